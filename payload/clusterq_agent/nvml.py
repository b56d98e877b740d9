"""NVIDIA's management library, through ctypes. A value that a device or driver lacks is None."""

import ctypes
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple

_SUCCESS = 0
_TEXT_BYTES = 96
_CORE_SENSOR = 0
_MAX_PROCESSES = 256
# nvmlClocksEventReasons that slow a busy GPU. The others say that it is idle, or that its clocks were set.
_THROTTLE_REASONS = (
    (0x04, "power cap"),
    (0x08, "hardware slowdown"),
    (0x20 | 0x40, "temperature"),
    (0x80, "power brake"),
)


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", c_uint), ("memory", c_uint))


class _Memory(ctypes.Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class _MemoryV2(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        ("total", c_ulonglong),
        ("reserved", c_ulonglong),
        ("free", c_ulonglong),
        ("used", c_ulonglong),
    )


class _ProcessInfo(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("memory", c_ulonglong), ("instance", c_uint), ("compute_instance", c_uint))


class Device(NamedTuple):
    """A card, or a MIG instance of one."""

    handle: c_void_p
    card: c_void_p
    card_index: int
    mig_index: Optional[int]
    name: str
    uuid: str
    # Drivers before 470 name an instance MIG-CARD_UUID/GPU_INSTANCE/COMPUTE_INSTANCE.
    old_mig_name: str


class Nvml:
    """It raises OSError where there is no library or no driver."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        if not self._call("nvmlInit_v2"):
            raise OSError("NVML does not start")

    def _call(self, name: str, *arguments: Any) -> bool:
        function = getattr(self._library, name, None)
        return function is not None and function(*arguments) == _SUCCESS

    def _number(self, name: str, *arguments: Any) -> Optional[int]:
        value = c_uint()
        return value.value if self._call(name, *arguments, byref(value)) else None

    def _text(self, name: str, handle: c_void_p) -> str:
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        self._call(name, handle, text, _TEXT_BYTES)
        return text.value.decode(errors="replace")

    def card_count(self) -> int:
        return self._number("nvmlDeviceGetCount_v2") or 0

    def devices(self) -> List[Device]:
        """Return the cards that we may open, each followed by its MIG instances."""
        devices = []
        for index in range(self.card_count()):
            card = c_void_p()
            if self._call("nvmlDeviceGetHandleByIndex_v2", index, byref(card)):
                name, uuid = self._text("nvmlDeviceGetName", card), self._text("nvmlDeviceGetUUID", card)
                devices.append(Device(card, card, index, None, name, uuid, ""))
                devices += self._instances(devices[-1])
        return devices

    def _instances(self, card: Device) -> List[Device]:
        instances = []
        for index in range(self._number("nvmlDeviceGetMaxMigDeviceCount", card.handle) or 0):
            handle = c_void_p()
            if self._call("nvmlDeviceGetMigDeviceHandleByIndex", card.handle, index, byref(handle)):
                gpu_instance = self._number("nvmlDeviceGetGpuInstanceId", handle)
                compute_instance = self._number("nvmlDeviceGetComputeInstanceId", handle)
                instance = card._replace(
                    handle=handle,
                    mig_index=index,
                    name=self._text("nvmlDeviceGetName", handle) or card.name,
                    uuid=self._text("nvmlDeviceGetUUID", handle),
                    old_mig_name=f"MIG-{card.uuid}/{gpu_instance}/{compute_instance}",
                )
                instances.append(instance)
        return instances

    def pids(self, device: Device) -> Set[int]:
        """Return the processes that compute on it."""
        for version in ("v3", "v2"):
            count, found = c_uint(_MAX_PROCESSES), (_ProcessInfo * _MAX_PROCESSES)()
            function = "nvmlDeviceGetComputeRunningProcesses_" + version
            if self._call(function, device.handle, byref(count), found):
                return {process.pid for process in found[: count.value]}
        return set()

    def read(self, device: Device) -> Dict[str, Any]:
        """Read one device. An instance shares its card's heat and clocks, but the card's power is not its own."""
        use = _Utilization()
        has_use = self._call("nvmlDeviceGetUtilizationRates", device.handle, byref(use))
        used, total = self._memory(device.handle)
        return {
            "index": device.card_index,
            "mig_index": device.mig_index,
            "name": device.name,
            "uuid": device.uuid,
            "util_percent": use.gpu if has_use else None,
            "memory_bytes": used,
            "memory_total_bytes": total,
            "power_watts": self._watts("nvmlDeviceGetPowerUsage", device),
            "power_limit_watts": self._watts("nvmlDeviceGetEnforcedPowerLimit", device),
            "temperature_celsius": self._number("nvmlDeviceGetTemperature", device.card, _CORE_SENSOR),
            "throttling": self._throttling(device.card),
        }

    def _memory(self, handle: c_void_p) -> Tuple[Optional[int], Optional[int]]:
        # The first version counts what the driver reserves as used.
        newer, older = _MemoryV2(version=2 << 24 | ctypes.sizeof(_MemoryV2)), _Memory()
        if self._call("nvmlDeviceGetMemoryInfo_v2", handle, byref(newer)):
            return newer.used, newer.total
        if self._call("nvmlDeviceGetMemoryInfo", handle, byref(older)):
            return older.used, older.total
        return None, None

    def _watts(self, name: str, device: Device) -> Optional[float]:
        milliwatts = self._number(name, device.handle) if device.mig_index is None else None
        return None if milliwatts is None else round(milliwatts / 1000, 1)

    def _throttling(self, card: c_void_p) -> List[str]:
        bits = c_ulonglong()
        if not self._call("nvmlDeviceGetCurrentClocksEventReasons", card, byref(bits)):
            self._call("nvmlDeviceGetCurrentClocksThrottleReasons", card, byref(bits))
        return [reason for mask, reason in _THROTTLE_REASONS if bits.value & mask]
