"""A GPU that is really the CPU: storages are tagged with a card, and torch's rules about devices are enforced.

It shows where tensors are and where the work is done. It says nothing of speed, kernels or rounding, and it does not see
inside a backward pass.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock, patch

import bitsandbytes  # noqa: F401  # it looks for a card as it is imported, and must not find ours
import torch
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1}  # the left factor
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "expand_as", "view_as", "__deepcopy__"}
INDEXING = {"__getitem__", "__setitem__"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "card", None) or tensor.device


class SimulatedGPU(TorchFunctionMode):
    def __init__(self, kind, memory):
        super().__init__()
        self.kind, self.memory, self.card = kind, memory, torch.device(kind, 0)
        self.held, self.peak, self.work, self.float64 = Counter(), Counter(), Counter(), Counter()

    def named(self, device):
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        return self.card if device == torch.device(self.kind) else device

    def put(self, tensor, card):
        if card.type != self.kind or hasattr(storage := tensor.untyped_storage(), "card"):
            return tensor
        self.float64[card] += tensor.dtype == torch.float64
        if self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        storage.card, self.held[card] = card, self.held[card] + storage.nbytes()
        weakref.finalize(storage, self.held.subtract, {card: storage.nbytes()})
        self.peak[card] = max(self.peak[card], self.held[card])
        if self.held[card] > self.memory:
            raise torch.OutOfMemoryError(f"{card} is out of memory.")
        return tensor

    def moved(self, tensor, *args, **kwargs):
        source = target = place_of(tensor)
        dtype = tensor.dtype
        for one in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(one, torch.Tensor):
                target, dtype = place_of(one), one.dtype
            elif isinstance(one, torch.dtype):
                dtype = one
            elif one is not None and not isinstance(one, bool):
                target = self.named(one)
        real = CPU if target.type == self.kind else target
        return self.put(tensor.to(real, dtype, copy=target != source or kwargs.get("copy", False)), target)

    def read(self, attribute, tensor):
        place = place_of(tensor)
        if attribute == "grad":
            return None if tensor.grad is None else self.put(tensor.grad, place)
        known = {"device": place, **{f"is_{kind}": place.type == kind for kind in ("cpu", "cuda", "mps")}}
        return known[attribute] if attribute in known else getattr(tensor, attribute)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if name == "__get__" and hasattr(func.__self__, "__name__"):
            return self.read(func.__self__.__name__, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.moved(*args, *[name] * (name in ("cpu", "cuda")), **kwargs)
        given = tensors_in([args, kwargs])
        cards = {place for place in map(place_of, given) if place.type == self.kind}
        if cards and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.kind} device type tensor to numpy. Use Tensor.cpu() first.")
        target = place_of(given[0]) if name in MAY_MIX | INDEXING and given else next(iter(cards), CPU)
        checked = given
        if name in INDEXING and (target != CPU or not tensors_in(args[1])):  # a slice is assigned by copy_
            checked = [args[0], *tensors_in(args[2:] if tensors_in(args[1]) else [])]
            cards &= set(map(place_of, checked))
        if cards and name not in MAY_MIX and len({place_of(one) for one in checked if one.ndim} | cards) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found at least two.")
        if kwargs.get("device") is not None:
            target = self.named(kwargs["device"])
            kwargs["device"] = CPU if target.type == self.kind else target
            if name in ("as_tensor", "asarray") and isinstance(args[0], torch.Tensor):
                return self.moved(args[0], target, kwargs.get("dtype"))
        result = func(*args, **kwargs)
        if name in PRODUCTS:
            self.work[target.type] += 2 * result.numel() * given[PRODUCTS[name]].shape[-1]
        old = {id(one.untyped_storage()) for one in given}
        for one in tensors_in(result):
            if id(one.untyped_storage()) not in old:
                self.put(one, target)
        return result


@contextmanager
def simulated_gpu(kind="cuda", memory=10**10, has_bf16=True):
    "Yield the simulation, with a card of this kind and these bytes."
    gpu = SimulatedGPU(kind, memory)

    def on_cpu(function):
        return lambda device_type="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    class Generator(torch.Generator):
        def __new__(cls, device=None):
            return super().__new__(cls)

    stand_ins = {
        "cuda.is_available": lambda: kind == "cuda",
        "backends.mps.is_available": lambda: kind == "mps",
        "cuda.device_count": lambda: int(kind == "cuda"),
        "cuda.get_device_capability": lambda *_: (8, 0),
        "cuda.get_device_properties": lambda *_: Mock(major=8, minor=0, memory_clock_rate=10**6, memory_bus_width=4096),
        "cuda.is_bf16_supported": lambda **_: has_bf16,
        "cuda.mem_get_info": lambda device: (memory - gpu.held[gpu.card], memory),
        "mps.recommended_max_memory": lambda: memory,
        "mps.current_allocated_memory": lambda: gpu.held[gpu.card],
        "cuda.is_current_stream_capturing": lambda: False,
        "Generator": Generator,
        "Event": lambda **_: Mock(),
    }
    stand_ins |= {f"cuda.memory_{what}": lambda device: 0 for what in ("reserved", "allocated")}
    stand_ins |= {
        name: on_cpu(getattr(torch, name)) for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype")
    }
    stand_ins |= {f"{kind}.get_rng_state": lambda *_: torch.get_rng_state()}
    idle = ("cuda.set_device", f"{kind}.set_rng_state", "accelerator.synchronize", "accelerator.current_accelerator")
    with ExitStack() as undo:
        for name, stand_in in (stand_ins | dict.fromkeys(idle, lambda *_, **__: None)).items():
            undo.enter_context(patch(f"torch.{name}", stand_in))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield undo.enter_context(gpu)
