"""What a GPU would be asked to do, counted on any device."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Each of these makes the host wait for the device: it needs a value, or the size of a result.
OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"}
OPERATORS |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "repeat_interleave"}
METHODS = {"tolist", "numpy", "__array__"}  # which no dispatcher sees on a CPU


class DeviceWork(TorchDispatchMode):
    """Counts the ``operations`` that are no mere views, and the host's ``reads``."""

    def __init__(self):
        super().__init__()
        self.operations = self.reads = 0
        self._methods = _Methods(self)

    def __enter__(self):
        self._methods.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._methods.__exit__(*error)

    def read(self):
        self.reads += 1

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        self.operations += not function.is_view
        indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
        if name in OPERATORS or any(x is not None and x.dtype == torch.bool for x in indices):
            self.read()
        return function(*arguments, **options or {})


class _Methods(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in METHODS:
            self.work.read()
        return function(*arguments, **options or {})
