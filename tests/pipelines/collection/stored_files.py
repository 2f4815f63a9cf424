"""Searches a workspace. Compression can hide content from a search of the bytes, so tables are decoded."""

import tempfile

import lance.file
import pyarrow as pa
import pyarrow.parquet as pq

from xmr.core import workspace
from xmr.core.storage import Location


def find_in_workspace(traces):
    """The files that hold each of `traces`, for those that are found. Local copies are included."""
    roots = {workspace.get_home(), Location.of(workspace.get_local_directory())}
    contents = {name: decode_file(root / name) for root in roots for name in root.list_files()}
    found = {trace: [name for name, content in contents.items() if trace in content] for trace in traces}
    return {trace: names for trace, names in found.items() if names}


def decode_file(file):
    content = file.read_bytes()
    if file.name.endswith(".parquet"):
        table = pq.read_table(pa.BufferReader(content))
    elif file.name.endswith(".arrow"):
        table = pa.ipc.open_file(content).read_all()
    elif file.name.endswith(".lance"):  # the file reader also returns rows that are marked as deleted
        with tempfile.NamedTemporaryFile() as copy:
            Location.of(copy.name).write_bytes(content)
            table = lance.file.LanceFileReader(copy.name).read_all().to_table()
    else:
        return content
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return content + sink.getvalue().to_pybytes()
