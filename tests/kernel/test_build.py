"""What a user is told when the kernel does not build."""

import pytest

from draftsmith.kernel import binding, build


@pytest.mark.parametrize(("compiler", "cause"), [("c++", "this line is at fault"), ("no-such-c++", "no-such-c++")])
def test_the_warning_quotes_the_cause(compiler, cause, tmp_path, monkeypatch, caplog):
    source = tmp_path / "kernel.cpp"
    source.write_text('void f() { static_assert(false, "this line is at fault"); }\n')
    monkeypatch.setattr(build, "SOURCE", source)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DRAFTSMITH_NATIVE", raising=False)
    assert binding.library.__wrapped__() is None
    assert cause in caplog.text
