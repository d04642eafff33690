"""A GPU that is really the CPU: storages are tagged with a card, and torch's rules about devices are enforced.

It shows where tensors are and where the work is done, and counts what makes a real card slow: bytes that cross, waits for
a value, calls, matrix work by its type, and memory. It says nothing of kernels, and it does not see inside a backward pass.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock, patch

import bitsandbytes  # noqa: F401  # it looks for a card as it is imported, and must not find ours
import torch
from torch.overrides import TorchFunctionMode

from entrenar.processor import adds_in_float32

CPU = torch.device("cpu")
PRODUCTS = dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm"), 0)  # the place of the left factor
PRODUCTS |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), 1)
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
WAITING |= {"nonzero", "unique", "bincount", "masked_select"}  # the shape of the result depends on the values
NO_KERNEL = {
    "__len__",
    "dim",
    "size",
    "numel",
    "is_floating_point",
    "data_ptr",
    "untyped_storage",
    "__hash__",
    "__set__",
}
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
        self.sent, self.fetched = 0, 0  # bytes to the card, and back
        self.waits, self.calls = 0, 0  # of the host for a value; of torch on the card, where a graph's replay is one
        self.work_by_type = Counter()  # on the card: "bf16", "fp16", "tf32" or "fp32"
        self.captured = None  # the calls of the graph that is being captured

    def wait(self):
        if self.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.waits += 1

    def crossing(self, tensor, source, target):
        "Count a copy of `tensor`. One from the host's ordinary memory cannot be captured either."
        if source.type == self.kind != target.type:
            self.wait()
            self.fetched += tensor.nbytes
        elif target.type == self.kind != source.type:
            if self.captured is not None:
                self.wait()
            self.sent += tensor.nbytes

    def product_type(self, left):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else left.dtype
        single = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, single)

    def compute(self, func, args, kwargs):
        "A CPU has no `out_dtype`."
        if kwargs.get("out_dtype") and func.__name__ in PRODUCTS:
            rest = {key: value for key, value in kwargs.items() if key != "out_dtype"}
            return func(*(tensor.to(kwargs["out_dtype"]) for tensor in args), **rest)
        return func(*args, **kwargs)

    def replay(self, captured):
        "Run the calls again on the very same tensors, as a CUDA graph does."
        self.calls += 1
        with torch._C.DisableTorchFunction():
            for func, args, kwargs, results in captured:
                for old, new in zip(results, tensors_in(self.compute(func, args, kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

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
        result = tensor.to(real, dtype, copy=target != source or kwargs.get("copy", False))
        self.crossing(result, source, target)
        if self.captured is not None and result is not tensor:
            self.captured.append((torch.Tensor.to, (tensor, dtype), {}, [result]))
        return self.put(result, target)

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
        is_masked = name in INDEXING and any(part.dtype == torch.bool for part in tensors_in(args[1]))
        if cards and (name in WAITING or (is_masked and name == "__getitem__")):
            self.wait()
        if name == "copy_":
            self.crossing(args[0], place_of(args[1]), target)
        result = self.compute(func, args, kwargs)
        self.calls += target.type == self.kind and name not in NO_KERNEL
        if self.captured is not None and name not in NO_KERNEL:
            self.captured.append((func, args, kwargs, tensors_in(result)))
        if name in PRODUCTS:
            self.work[target.type] += (flops := 2 * result.numel() * (left := given[PRODUCTS[name]]).shape[-1])
            self.work_by_type[self.product_type(left)] += flops * (target.type == self.kind)
        old = {id(one.untyped_storage()) for one in given}
        for one in tensors_in(result):
            if id(one.untyped_storage()) not in old:
                self.put(one, target)
        return result


@contextmanager
def simulated_gpu(kind="cuda", memory=10**10, has_bf16=True):
    "Yield the simulation, with a card of this kind and these bytes."
    gpu = SimulatedGPU(kind, memory)
    adds_in_float32.cache_clear()  # it is a new card

    def on_cpu(function):
        return lambda device_type="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    class Generator(torch.Generator):
        def __new__(cls, device=None):
            return super().__new__(cls)

    class Graph(list):
        def replay(self):
            gpu.replay(self)

    @contextmanager
    def capturing(graph):
        gpu.captured = graph
        try:
            yield
        finally:
            gpu.captured = None

    stand_ins = {
        "cuda.CUDAGraph": Graph,
        "cuda.graph": capturing,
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
