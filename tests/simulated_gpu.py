"""A GPU that is really the CPU: storages are tagged with a card, and torch's rules about devices are enforced.

It shows where tensors are and where the work is done, in forward and backward passes, and counts what makes a real card slow.
It says nothing of the speed of kernels. It compiles nothing, and it sees neither other threads nor a kernel's scratch memory.
"""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from entrenar.processor import adds_in_float32

with suppress(ImportError):
    import bitsandbytes  # noqa: F401  # it looks for a card as it is imported, and must not find ours


def names(text):
    return frozenset(text.split())


CPU, HALF = torch.device("cpu"), (torch.bfloat16, torch.float16)
# Matrix work is counted in the kernels that these calls come down to. Each of those has the place of its left factor.
PRODUCTS = names("linear matmul __matmul__ __rmatmul__ mm bmm addmm addmm_ baddbmm baddbmm_ einsum tensordot")
PRODUCTS |= names("scaled_dot_product_attention _grouped_mm")
KERNELS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# The host waits for a value, for the shape of a result, or to learn whether a factorization has failed.
WAITING = names("item tolist __bool__ __int__ __float__ __index__ __contains__ __format__ __repr__ equal allclose")
WAITING |= names("_local_scalar_dense is_nonzero nonzero argwhere unique unique_consecutive bincount masked_select")
WAITING |= names(
    "cholesky cholesky_inverse inverse linalg_cholesky linalg_inv linalg_solve linalg_lu_factor linalg_lstsq"
)
WAITING |= names("svd linalg_svd linalg_svdvals linalg_eigh linalg_eigvalsh linalg_pinv linalg_matrix_rank")
FROM_DATA = names("tensor as_tensor asarray new_tensor")
NO_KERNEL = names("__len__ dim size stride numel element_size is_floating_point is_contiguous data_ptr untyped_storage")
NO_KERNEL |= names("__hash__ __set__ backward grad")
MAY_MIX = names(
    "copy_ __set__ _has_compatible_shallow_copy_type _parse_to expand_as view_as __deepcopy__ backward grad"
)
INDEXING = names("__getitem__ __setitem__")
CPU_ONLY = names("numpy __array__ histogram apply_ map_ pin_memory")


def tensors_in(value):
    tensors = []
    for part in value if isinstance(value, (list, tuple)) else value.values() if isinstance(value, dict) else (value,):
        if isinstance(part, torch.Tensor):
            tensors.append(part)
        elif isinstance(part, (list, tuple, dict)):
            tensors += tensors_in(part)
    return tensors


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "card", None) or tensor.device


def caller():
    "The innermost line outside torch and this file."
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (__name__, "torch"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def waits_for_values(name, args, kwargs):
    "Whether a call on the card must wait with these arguments."
    if name == "repeat_interleave":
        return bool(tensors_in([args[1:], kwargs]) or len(args) + len(kwargs) == 1) and "output_size" not in kwargs
    if name == "one_hot":
        return len(args) + len(kwargs) == 1
    if name == "where":
        return len(args) + len(kwargs) == 1
    return name in WAITING or name in ("arange", "full") or kwargs.get("check_errors", False)


class Kernels(TorchDispatchMode):
    "Sees below torch's Python functions: the products inside a call, and every kernel of a backward pass."

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.last = gpu, CPU

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, name, kwargs = self.gpu, func.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            if name in PRODUCTS and name not in KERNELS:  # under `inference_mode` they come whole
                with self:
                    return func.decompose(*args, **kwargs)
            result = func(*args, **kwargs)
            place = gpu.calling or self.follow(func, name, tensors_in([args, kwargs]), result)
            if name in KERNELS:
                gpu.add_work(place, left := args[KERNELS[name]], 2 * result.numel() * left.shape[-1])
            elif name.startswith(ATTENTION):
                query, key = args[1:3] if name.endswith("backward") else args[:2]
                gpu.add_work(place, query, (10 if name.endswith("backward") else 4) * query.numel() * key.shape[-2])
        return result

    def follow(self, func, name, given, result):
        "A kernel of a backward pass runs where its inputs are, and one that has none runs where the last one did."
        gpu = self.gpu
        if given:
            self.last = gpu.card if gpu.card in map(place_of, given) else CPU
        if self.last == gpu.card:
            gpu.calls += not func.is_view
            if name in WAITING:
                gpu.wait(name)
            for tensor in tensors_in(result):
                gpu.put(tensor, gpu.card)
        return self.last


class SimulatedGPU(TorchFunctionMode):
    def __init__(self, kind, memory):
        super().__init__()
        self.kind, self.memory, self.card = kind, memory, torch.device(kind, 0)
        self.held, self.peak = Counter(), Counter()  # bytes, by device
        self.work = Counter()  # operations of matrix products and attention, by the type of device
        self.work_by_type = Counter()  # those on the card: "bf16", "fp16", "tf32", "fp32" or "fp64"
        self.float64 = Counter()  # such tensors made, by device
        self.sent, self.fetched = 0, 0  # bytes to the card, and back
        self.pageable = 0  # those of them whose end on the host was not pinned
        self.waits = 0  # of the host for a value, or in `synchronize`
        self.blocking_sends = 0  # copies to the card without `non_blocking`, which also wait for all earlier work
        self.stalls = Counter()  # both of those, by "call at file:line"
        self.calls, self.replays = 0, 0  # of torch on the card, where a graph's replay is one; and those replays
        self.captured, self.before_capture = None, {}  # the calls of the graph being captured, and what they overwrote
        self.calling, self.kernels = None, Kernels(self)  # where the Python call that is running now does its work

    def stall(self, name):
        if self.captured is not None:
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        self.stalls[f"{name} at {caller()}"] += 1

    def wait(self, name="synchronize"):
        self.stall(name)
        self.waits += 1

    def crossing(self, tensor, source, target, name, non_blocking=False, host=None):
        "Count a copy of `tensor`, whose end on the host is `host`."
        if (source.type == self.kind) == (target.type == self.kind) or "meta" in (source.type, target.type):
            return
        is_pinned = host is not None and hasattr(host.untyped_storage(), "pinned")
        self.pageable += 0 if is_pinned else tensor.nbytes
        if source.type == self.kind:
            self.fetched += tensor.nbytes
            if not (non_blocking and is_pinned):
                self.wait(name)
        else:
            self.sent += tensor.nbytes
            if not non_blocking or (self.captured is not None and not is_pinned):
                self.stall(name)
                self.blocking_sends += 1

    def add_work(self, place, left, operations):
        self.work[place.type] += operations
        if place.type == self.kind:
            if not left.is_floating_point():
                raise NotImplementedError(f'"addmm_{self.kind}" not implemented for {left.dtype}')
            single = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
            types = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
            self.work_by_type[types.get(left.dtype, single)] += operations

    def compute(self, func, args, kwargs, place):
        name, outer, self.calling = func.__name__, self.calling, place
        try:
            if name in ("backward", "grad"):
                self.calling = None
            if name == "histc" and place.type == "cuda":  # a CPU's takes no integers
                return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
            if name not in PRODUCTS:
                return func(*args, **kwargs)
            if kwargs.get("out_dtype") and place.type == "cuda" and name in ("mm", "bmm", "addmm", "baddbmm"):
                return self.widening_product(func, args, **kwargs)
            with nullcontext() if self.kernels in _get_current_dispatch_mode_stack() else self.kernels:
                return func(*args, **kwargs)
        finally:
            self.calling = outer

    def widening_product(self, func, args, out_dtype, **kwargs):
        "A product with `out_dtype`, which a CPU does not have."
        left, right = args[KERNELS[func.__name__] :][:2]
        if left.dtype != right.dtype or not (
            out_dtype == left.dtype or (out_dtype == torch.float32 and left.dtype in HALF)
        ):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        with torch.autocast("cpu", enabled=False), _disable_current_modes():
            result = func(*(tensor.to(out_dtype) for tensor in args), **kwargs)
        if result.requires_grad:
            result.register_hook(Mock(spec=[], side_effect=RuntimeError("a product with out_dtype has no derivative")))
        self.add_work(self.card, left, 2 * result.numel() * left.shape[-1])
        return result

    @contextmanager
    def capturing(self, graph, *_, **__):
        "A capture only records: what its calls wrote is taken back, and what they made holds rubbish until a replay."
        self.wait("graph")
        self.captured = graph
        try:
            yield
        finally:
            self.captured = None
            with torch._C.DisableTorchFunction():
                for storage, before in self.before_capture.values():
                    storage.fill_(255) if before is None else storage.copy_(before)
            self.before_capture = {}

    def keep_for_capture(self, tensors, are_new=False):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self.before_capture and hasattr(storage, "card"):
                self.before_capture[id(storage)] = storage, None if are_new else storage.clone()

    def replay(self, captured):
        "Run the calls again on the very same tensors, as a CUDA graph does."
        self.calls, self.replays = self.calls + 1, self.replays + 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, results, autocast in captured:
                with torch.autocast("cpu", autocast) if autocast else nullcontext():
                    again = tensors_in(self.compute(func, args, kwargs, self.card))
                for old, new in zip(results, again, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

    def ran(self, func, args, kwargs, results, place):
        "Count a call, and record it if a graph is being captured. A graph replays nothing that the host did."
        if place.type == self.kind:
            self.calls += 1
            if self.captured is not None:
                self.keep_for_capture(results, are_new=True)
                autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
                self.captured.append((func, args, kwargs, results, autocast))

    def run_backward(self, engine, *args, **kwargs):
        "Hooks, custom functions and recomputed blocks are Python, so they see the card. The rest is seen as kernels."
        with nullcontext() if self in _get_current_function_mode_stack() else self:
            with torch._C.DisableTorchFunction():
                for root, gradient in zip(*args[:2], strict=False):
                    if isinstance(root, torch.Tensor) and gradient is not None:
                        self.put(gradient, place_of(root))
            with nullcontext() if self.kernels in _get_current_dispatch_mode_stack() else self.kernels:
                return engine(*args, **kwargs)

    def named(self, device):
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        return self.card if device.type == self.kind else device

    def put(self, tensor, card):
        if card.type != self.kind or hasattr(storage := tensor.untyped_storage(), "card"):
            return tensor
        self.float64[card] += tensor.dtype == torch.float64
        if self.kind == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it.")
        storage.card, self.held[card] = card, self.held[card] + storage.nbytes()
        weakref.finalize(storage, self.held.subtract, {card: storage.nbytes()})
        self.peak[card] = max(self.peak[card], self.held[card])
        if self.held[card] > self.memory:
            raise torch.OutOfMemoryError(f"{card} is out of memory.")
        return tensor

    def pinned(self, tensor):
        tensor.untyped_storage().pinned = True
        return tensor

    def moved(self, tensor, *args, name="to", **kwargs):
        source = target = place_of(tensor)
        dtype, non_blocking = tensor.dtype, kwargs.get("non_blocking", False)
        for argument in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(argument, torch.Tensor):
                target, dtype = place_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, bool):
                non_blocking = non_blocking or argument
            elif argument is not None:
                target = self.named(argument)
        how = {"device": CPU if target.type == self.kind else target, "dtype": dtype}
        how |= {"copy": target != source or kwargs.get("copy", False)}
        how |= {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        result = self.compute(torch.Tensor.to, (tensor,), how, target)
        if result is tensor:
            return result
        is_fetch = source.type == self.kind
        host = tensor if not is_fetch else self.pinned(result) if non_blocking and target == CPU else result
        self.crossing(result, source, target, name, non_blocking, host)
        if result.grad_fn is not None and source != target:
            result.grad_fn.register_hook(lambda gradients, _: self.send_back(gradients, source))
        self.ran(torch.Tensor.to, (tensor,), how, [self.put(result, target)], target)
        return result

    def send_back(self, gradients, source):
        with torch._C.DisableTorchFunction():
            return tuple(None if gradient is None else self.moved(gradient, source) for gradient in gradients)

    def read(self, attribute, tensor):
        place = place_of(tensor)
        if attribute == "grad":
            return None if tensor.grad is None else self.put(tensor.grad, place)
        if attribute in ("is_cpu", "is_cuda", "is_mps"):
            return place.type == attribute[3:]
        return place if attribute == "device" else getattr(tensor, attribute)

    def indexing(self, name, tensor, index, *value):
        "A mask or a single index makes the host wait, and a list or an index from the host is sent first."
        parts = index if isinstance(index, tuple) else (index,)
        parts = [torch.as_tensor(part) if isinstance(part, list) or hasattr(part, "ctypes") else part for part in parts]
        bounds = tensors_in([(part.start, part.stop) for part in parts if isinstance(part, slice)])
        indices = [part for part in tensors_in(parts) if part.ndim]
        is_number = bool(value) and not (tensors_in(value) and (value[0].ndim or place_of(value[0]) != CPU))
        is_fill = is_number and len(indices) == 1 and indices[0].dtype == torch.bool  # as `masked_fill_`
        for part in (*tensors_in(parts), *bounds):
            if place_of(part).type == self.kind and (not part.ndim or (part.dtype == torch.bool and not is_fill)):
                self.wait(name)
            elif part.ndim:
                self.crossing(part, place_of(part), place_of(tensor), name)
        if is_number and indices and not is_fill:
            self.crossing(torch.empty((), dtype=tensor.dtype), CPU, place_of(tensor), name)
        elif tensors_in(value) and not is_number and not indices:  # a slice is assigned by `copy_`
            self.crossing(value[0], place_of(value[0]), place_of(tensor), name)

    def check_devices(self, name, args, kwargs, given, cards):
        if name in CPU_ONLY:
            raise TypeError(f"can't convert {self.kind} device type tensor to numpy, or call {name}. Use Tensor.cpu().")
        if name in INDEXING:
            indices = [index for index in tensors_in(args[1]) if index.ndim]
            given = [
                args[0],
                *(tensors_in(args[2:]) if indices else []),
                *(indices if place_of(args[0]) == CPU else []),
            ]
            cards = cards & set(map(place_of, given))
        written = given[:1] if name.endswith("_") and not name.startswith("_") else []
        if (
            name not in MAY_MIX
            and len({place_of(one) for one in (*written, *(t for t in given if t.ndim))} | cards) > 1
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found at least two.")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and hasattr(func.__self__, "__name__"):
            return self.read(func.__self__.__name__, args[0])
        if name in NO_KERNEL and name not in ("backward", "grad"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.moved(*args, *[name] * (name in ("cpu", "cuda")), name=name, **kwargs)
        if name == "is_pinned":
            return hasattr(args[0].untyped_storage(), "pinned")
        given, pins = tensors_in((*args, *kwargs.values())), kwargs.pop("pin_memory", False)
        places = set(map(place_of, given))
        cards = places & {self.card}
        if cards and (len(places) > 1 or name in CPU_ONLY) and name not in FROM_DATA:
            self.check_devices(name, args, kwargs, given, cards)
        if name == "pin_memory":
            return self.pinned(args[0].clone())
        follows_first = name in MAY_MIX or name in INDEXING or name == "new_tensor"
        target = place_of(given[0]) if follows_first and given else CPU if name == "tensor" else next(iter(cards), CPU)
        if kwargs.get("device") is not None:
            target = self.named(kwargs["device"])
            kwargs["device"] = CPU if target.type == self.kind else target
            if name in ("as_tensor", "asarray") and isinstance(args[0], torch.Tensor):
                return self.moved(args[0], target, kwargs.get("dtype"), name=name)
        if (generator := kwargs.get("generator")) is not None and generator.device.type != target.type != "meta":
            raise RuntimeError(f"Expected a '{target.type}' device type for generator but found '{generator.device}'")
        if cards and name in INDEXING:
            self.indexing(name, *args)
        elif cards and waits_for_values(name, args, kwargs):
            self.wait(name)
        elif name == "copy_":
            source, non_blocking = place_of(args[1]), kwargs.get("non_blocking", args[2:] == (True,))
            self.crossing(args[0], source, target, name, non_blocking, args[source == CPU])
        if self.captured is not None:
            self.keep_for_capture(given)
        result = self.compute(func, args, kwargs, target)
        if name in FROM_DATA and not isinstance(args[-1] if args else None, torch.Tensor):
            for _ in tensors_in(args[-1:]) if cards else ():  # each number of a list is read by itself
                self.wait(name)
            result = result.clone() if target.type == self.kind else result  # it may share a numpy array's memory
            self.crossing(result, CPU, target, name)
        results = tensors_in(result)
        if name in NO_KERNEL:
            return result
        if pins or (target.type == self.kind and not all(hasattr(new.untyped_storage(), "card") for new in results)):
            old = {id(tensor.untyped_storage()) for tensor in given}
            for tensor in results:
                if id(tensor.untyped_storage()) not in old:
                    self.pinned(tensor) if pins else self.put(tensor, target)
        self.ran(func, args, kwargs, results, target)
        return result


def stand_ins(gpu, has_bf16):
    "What torch says of the card, by name."
    kind, card, memory = gpu.kind, gpu.card, gpu.memory

    def on_cpu(function):
        return lambda device_type="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    class Generator(torch.Generator):
        device = CPU

        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self.device = gpu.named(device)

    class Graph(list):
        def replay(self):
            gpu.replay(self)

        def pool(self):
            return None

    def stream_or_event(*_, **__):
        return Mock(synchronize=gpu.wait, query=lambda: True)

    def reset_peak(*_):
        gpu.peak[card] = gpu.held[card]

    properties = Mock(major=8, minor=0, memory_clock_rate=10**6, memory_bus_width=4096, multi_processor_count=108)
    properties.configure_mock(name="simulated", total_memory=memory)
    engine = torch.autograd._engine_run_backward
    answers = {
        "cuda.is_available": kind == "cuda",
        "backends.mps.is_available": kind == "mps",
        "cuda.device_count": int(kind == "cuda"),
        "cuda.current_device": 0,
        "cuda.get_device_name": "simulated",
        "cuda.get_device_capability": (8, 0),
        "cuda.get_device_properties": properties,
        "cuda.is_bf16_supported": has_bf16,
        "mps.recommended_max_memory": memory,
    }
    answers |= dict.fromkeys(("cuda.set_device", f"{kind}.set_rng_state", "accelerator.current_accelerator"))
    answers |= dict.fromkeys((f"{kind}.empty_cache", "cuda.graph_pool_handle"))
    answers |= dict.fromkeys(("cuda.stream", "cuda.device"), nullcontext())
    held = ("cuda.memory_reserved", "cuda.memory_allocated", "mps.current_allocated_memory")
    return {
        **{name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
        **dict.fromkeys(held, lambda *_: gpu.held[card]),
        **dict.fromkeys((f"{kind}.synchronize", "accelerator.synchronize"), lambda *_: gpu.wait()),
        **dict.fromkeys(("Event", "cuda.Event", "cuda.Stream", "cuda.current_stream"), stream_or_event),
        **{name: on_cpu(getattr(torch, name)) for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype")},
        "cuda.mem_get_info": lambda *_: (memory - gpu.held[card], memory),
        "cuda.max_memory_allocated": lambda *_: gpu.peak[card],
        "cuda.reset_peak_memory_stats": reset_peak,
        "cuda.CUDAGraph": Graph,
        "cuda.graph": gpu.capturing,
        "cuda.is_current_stream_capturing": lambda: gpu.captured is not None,
        f"{kind}.get_rng_state": lambda *_: torch.get_rng_state(),
        "autograd._engine_run_backward": lambda *args, **kwargs: gpu.run_backward(engine, *args, **kwargs),
        "Generator": Generator,
    }


@contextmanager
def simulated_gpu(kind="cuda", memory=10**10, has_bf16=True):
    "Yield the simulation, with a card of this kind and these bytes."
    gpu = SimulatedGPU(kind, memory)
    adds_in_float32.cache_clear()  # it is a new card
    with ExitStack() as undo:
        for name, stand_in in stand_ins(gpu, has_bf16).items():
            undo.enter_context(patch(f"torch.{name}", stand_in))
        # A checkpoint compares each tensor's device as it was seen inside a call, where it is the CPU, and outside one.
        checks = "torch.utils.checkpoint._allowed_determinism_checks_to_fns"
        undo.enter_context(patch.dict(checks, default=lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield undo.enter_context(gpu)
