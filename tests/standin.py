"""A stand-in GPU. Tensors really lie on the CPU, but say that they are on `cuda:0` and keep to its rules.

Mixing devices raises, as does reading a device tensor as NumPy or waiting for the device inside a graph. It counts what
costs a real GPU its time: the host's waits, transfers and graph captures. It cannot show that CUDA's kernels work.
"""

import collections
import contextlib
import traceback
import types

import torch
from torch.nn.attention.flex_attention import AuxOutput
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from draftsmith.heads import flex
from draftsmith.ops import graphs

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
MEMORY = 8 * 2**30
#: These hand a value to Python.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "__format__"}
#: The shape of their result depends on values.
SHAPED_BY_VALUES = {"nonzero", "masked_select", "unique", "bincount"}
INDEXING = {"__getitem__", "__setitem__"}
MOVES = {"to", "cpu", "cuda", "type_as"}
#: These take tensors of any devices, and compute nothing from them.
NEUTRAL = {"__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "_parse_to", "backward", "grad"}


def storage_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_device(tensor):
    return not tensor.is_mkldnn and getattr(storage_of(tensor), "on_standin", False)


def mark(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu":
            storage_of(tensor).on_standin = True
    return result


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class StandIn(TorchFunctionMode):
    """`counts` has `waits`, `to_host`, `to_device`, `captures` and `replays`. `places` tells where each wait was."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()
        self.places = collections.Counter()
        self.capturing = False

    def count(self, *events):
        if self.capturing:
            raise RuntimeError(f"{events[0]} inside a CUDA graph")
        self.counts.update(events)
        if "waits" in events:
            ours = [frame for frame in traceback.extract_stack(limit=14) if "/draftsmith/" in frame.filename]
            self.places[ours[-1].name if ours else "a library"] += 1

    @contextlib.contextmanager
    def counting(self):
        self.counts.clear()
        self.places.clear()
        yield self.counts

    def __torch_function__(self, function, kinds, arguments=(), options=None):
        options = dict(options or {})
        name = getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        there = any(map(on_device, tensors))
        if name == "__get__":
            lies = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if there and function.__self__.__name__ in lies:
                return lies[function.__self__.__name__]
        elif name in NEUTRAL:
            result = function(*arguments, **options)
            stays_there = there if name == "grad" else name == "__deepcopy__" and on_device(arguments[0])
            return mark(result) if stays_there else result
        elif name in MOVES:
            return self.move(name, *arguments, **options)
        elif name == "copy_":
            self.transfer(on_device(arguments[1]), on_device(arguments[0]), options.get("non_blocking"))
            return function(*arguments, **options)
        elif options.get("device") is not None:
            return self.create(name, function, arguments, options)
        elif there:
            self.check(name, arguments, tensors)
        result = function(*arguments, **options)
        return mark(result) if there else result

    def transfer(self, from_device, to_device, non_blocking):
        if from_device != to_device:
            waits = [] if non_blocking else ["waits"]
            self.count("to_host" if from_device else "to_device", *waits)

    def move(self, name, tensor, *arguments, copy=False, **options):
        like = next((argument for argument in arguments if isinstance(argument, torch.Tensor)), None)
        dtype, non_blocking = None, False
        if like is not None:
            device, dtype = CUDA if on_device(like) else CPU, like.dtype
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        else:
            device = torch.device(name)
        if tensor.is_meta or (device is not None and device.type == "meta"):
            return tensor.to(*arguments, **options)
        source = on_device(tensor)
        destination = source if device is None else is_cuda(device)
        self.transfer(source, destination, non_blocking)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or source != destination)
        return mark(moved) if destination else moved

    def create(self, name, function, arguments, options):
        if not is_cuda(options["device"]):
            return function(*arguments, **options)
        if name in ("tensor", "as_tensor"):
            self.transfer(False, True, non_blocking=False)
        generator = options.get("generator")
        if generator is not None and not getattr(generator, "on_standin", False):
            raise RuntimeError(f"{name} on cuda:0 got a generator of the CPU")
        return mark(function(*arguments, **options | {"device": CPU}))

    def check(self, name, arguments, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name in READS or name in SHAPED_BY_VALUES:
            self.count("to_host", "waits")
        if name == "new_tensor":
            self.transfer(False, True, non_blocking=False)
        if name in INDEXING and on_device(arguments[0]):
            # An index may come from the host, which then waits.
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            for index in indices:
                is_tensor = isinstance(index, torch.Tensor)
                if isinstance(index, list | range) or (is_tensor and index.ndim and not on_device(index)):
                    self.transfer(False, True, non_blocking=False)
                elif is_tensor and index.dtype == torch.bool:
                    self.count("to_host", "waits")
            if name == "__setitem__" and isinstance(arguments[2], torch.Tensor):
                self.transfer(on_device(arguments[2]), True, non_blocking=False)
            return
        if name == "__setitem__":
            self.count("to_host", "waits")
            return
        # Autograd makes tensors out of our sight, and a number without dimensions goes with any device.
        in_backward = torch._C._current_graph_task_id() != -1
        if not in_backward and any(tensor.ndim and not tensor.is_meta and not on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found cuda:0 and cpu")

    def record(self, function, inputs, pool, device):
        """In place of `graphs.record`."""

        def run():
            self.capturing = True
            try:
                return function(*inputs)
            finally:
                self.capturing = False

        def replay():
            self.count("replays")
            return run()

        self.count("captures", "waits")
        run()
        return replay


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_standin = is_cuda(device)
        return generator


def dense_flex_attention(queries, keys, values, block_mask, enable_gqa, return_aux):
    """What the fused kernel computes. torch's own has no backward pass on a CPU."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (part.repeat_interleave(group, dim=1) for part in (keys, values))
    rows, columns = (torch.arange(part.shape[2], device=part.device) for part in (queries, keys))
    scores = (queries @ keys.mT).float() * queries.shape[-1] ** -0.5
    scores = scores.masked_fill(~block_mask.mask_mod(0, 0, rows[:, None], columns), -torch.inf)
    return scores.softmax(-1).to(values.dtype) @ values, AuxOutput(lse=scores.logsumexp(-1))


@contextlib.contextmanager
def standin_gpu(monkeypatch):
    device = StandIn()
    real_autocast = torch.autocast.__init__
    event = types.SimpleNamespace(synchronize=lambda: device.count("waits"))
    replacements = [
        (graphs, "record", device.record),
        (flex, "compiled_kernel", lambda: dense_flex_attention),
        (torch, "Generator", Generator),
        (
            torch.autocast,
            "__init__",
            lambda self, device_type, *more, **named: real_autocast(self, "cpu", *more, **named),
        ),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (torch.accelerator, "synchronize", lambda *_: device.count("waits")),
        (torch.accelerator, "empty_cache", lambda: None),
        (torch.accelerator, "device_index", lambda _: contextlib.nullcontext()),
        (torch.cuda, "device", lambda _: contextlib.nullcontext()),
        (torch.cuda, "current_stream", lambda _: types.SimpleNamespace(record_event=lambda: event)),
        (torch.cuda, "mem_get_info", lambda *_: (MEMORY, MEMORY)),
        (torch.cuda, "memory_reserved", lambda *_: 0),
        (torch.cuda, "memory_allocated", lambda *_: 0),
        (torch.cuda, "get_device_name", lambda *_: "Stand-in"),
        (torch.cuda, "get_device_capability", lambda *_, **__: (9, 0)),
        (torch.cuda, "is_bf16_supported", lambda **_: True),
    ]
    for owner, name, replacement in replacements:
        monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode holds only in its own thread.
    with device:
        yield device
