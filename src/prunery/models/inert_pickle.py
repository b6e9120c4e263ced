"""A `pickle_module` for torch.load that rebuilds tensors and containers, and nothing else.

Every other class or function that the file names is never imported: a stand-in takes its place,
which accepts anything and does nothing.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import torch

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class _Sealed(type):
    def __setattr__(cls, name: str, value: object) -> None:
        """A pickle may set attributes on any class that it names."""


class Unread(dict, metaclass=_Sealed):
    """Keeps the items of a mapping of any class, since the weights may be among them."""

    # torch.load looks for this on the modules in a file of its older format.
    dump_patches = False

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore(self, *_: object) -> None:
        pass

    __setstate__ = __call__ = append = extend = add = _ignore

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Functions are handed over as new lambdas, whose attributes it is harmless to set.
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else Unread


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
