"""Stand-ins for a GPU: a CUDA driver on host memory, and a TensorRT that ONNX Runtime computes for.

The TensorRT has only the names that its version has, and refuses what the real one refuses.
"""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import onnxruntime

from depthc.runtime.staged.cuda import DeviceArray, Memory

_TYPES = {"float": "FLOAT", "float16": "HALF", "int32": "INT32", "bool": "BOOL"}


class Driver:
    def __init__(self):
        self.live = {}

    def __getattr__(self, name):
        assert name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent") or (
            name
            in ("cuStreamCreate", "cuStreamSynchronize", "cuDeviceGetName", "cuDeviceGetAttribute")
        )
        return lambda *_: 0

    def cuMemAlloc_v2(self, address, size):
        memory = np.full(size.value, 255, np.uint8)  # NaN, wherever it is read unwritten.
        address._obj.value = memory.ctypes.data
        self.live[memory.ctypes.data] = memory

    def cuMemFree_v2(self, address):
        del self.live[address.value]

    def cuMemsetD8Async(self, address, byte, size, stream):
        ctypes.memset(self._within(address, size), byte.value, size.value)

    def cuMemcpyHtoDAsync_v2(self, to, source, size, stream):
        ctypes.memmove(self._within(to, size), source.value, size.value)

    def cuMemcpyDtoHAsync_v2(self, to, source, size, stream):
        ctypes.memmove(to.value, self._within(source, size), size.value)

    def cuMemcpyDtoDAsync_v2(self, to, source, size, stream):
        ctypes.memmove(self._within(to, size), self._within(source, size), size.value)

    def _within(self, address, size):
        assert any(
            a <= address.value <= a + m.size - size.value for a, m in list(self.live.items())
        )
        return address.value


def tensorrt(version, gpu, log):
    """`gpu()` gives the Gpu whose memory the engines use. Builds and flags are put in `log`."""
    old = version.startswith("8")

    class Context:
        def __init__(self, engine):
            self.engine, self.shapes, self.addresses = engine, {}, {}

        def set_input_shape(self, name, shape):
            least, _, most = self.engine.profile[name]
            self.shapes[name] = shape
            return all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))

        def set_tensor_address(self, name, address):
            self.addresses[name] = address

        def get_tensor_shape(self, name):
            return self._results()[name].shape

        def execute_async_v3(self, stream_handle):
            assert self.device_memory and len(set(self.addresses.values())) == len(self.addresses)
            for name, result in self._results().items():
                self._at(name, result.shape).upload(result)
            return True

        def _results(self):
            feed = {name: self._at(name, shape).download() for name, shape in self.shapes.items()}
            names = [output.name for output in self.engine.session.get_outputs()]
            return dict(zip(names, self.engine.session.run(None, feed), strict=True))

        def _at(self, name, shape):
            dtype = np.dtype({"float": "float32"}.get(kind := self.engine.types[name], kind))
            return DeviceArray(Memory(gpu(), self.addresses[name], 0), shape, dtype)

    def deserialize(plan):
        path, profile, built_by = json.loads(plan)
        if built_by != version:
            return None
        session = onnxruntime.InferenceSession(path)
        types = {v.name: v.type[7:-1] for v in [*session.get_inputs(), *session.get_outputs()]}
        engine = SimpleNamespace(session=session, profile=profile, types=types)
        engine.get_tensor_dtype = lambda name: SimpleNamespace(name=_TYPES[types[name]])
        if old:
            engine.device_memory_size = 64
            engine.create_execution_context_without_device_memory = lambda: Context(engine)
        else:
            engine.device_memory_size_v2 = 64
            engine.create_execution_context = lambda strategy: Context(engine)
        return engine

    def build(network, config):
        log.append(network.path)
        return json.dumps([network.path, config.profile.shapes, version]).encode()

    def parser(network, logger):
        return SimpleNamespace(parse_from_file=lambda path: not setattr(network, "path", path))

    def profile():
        shapes = {}
        return SimpleNamespace(shapes=shapes, set_shape=lambda n, *three: shapes.update({n: three}))

    def config():
        made = SimpleNamespace(set_flag=log.append, clear_flag=lambda flag: None)
        made.add_optimization_profile = lambda profile: setattr(made, "profile", profile)
        return made

    def builder(logger):
        return SimpleNamespace(
            create_network=lambda flags: (
                log.append(flags) or SimpleNamespace(num_layers=0, get_layer=None)
            ),
            create_builder_config=config,
            create_optimization_profile=profile,
            build_serialized_network=build,
        )

    def enumeration(*names):
        return SimpleNamespace(**{name: name for name in names})

    flags = {"8": {"EXPLICIT_BATCH": 0}, "1": {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}}[
        version[0]
    ]
    return SimpleNamespace(
        __version__=version,
        Logger=type("Logger", (), {"ERROR": 1, "__init__": lambda self, severity: None}),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialize),
        Builder=builder,
        OnnxParser=parser,
        NetworkDefinitionCreationFlag=SimpleNamespace(**flags),
        BuilderFlag=enumeration("TF32", "FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"),
        LayerType=enumeration("REDUCE", "ELEMENTWISE", "UNARY"),
        **{} if old else {"ExecutionContextAllocationStrategy": enumeration("USER_MANAGED")},
    )
