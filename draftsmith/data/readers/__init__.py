"""From files, folders and data sets to conversations.

`records` reads the files that `finding` lists, through `json_rows` and `tables`, and `memory` reads Python objects.
Both give records, which `formats` turns into conversations.
"""
