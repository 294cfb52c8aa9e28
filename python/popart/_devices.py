"""Devices. Every one is this machine's CPU, and says only how many IPUs it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType

from popart._enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart._errors import popart_exception

# Of the options for a modelled device, only `numIPUs` has an effect.
MODEL_OPTIONS = ("numIPUs", "tilesPerIPU", "ipuVersion", "compileIPUCode", "syncPattern")


@dataclass(slots=True)
class DeviceInfo:
    type: DeviceType
    numIpus: int = 1
    id: int = 0
    connectionType: DeviceConnectionType = DeviceConnectionType.Always
    isAttached: bool = True

    def attach(self) -> bool:
        self.isAttached = True
        return True

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> "DeviceInfo":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.detach()


class DeviceManager:
    __slots__ = ()

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, opts: Mapping[str, object]) -> DeviceInfo:
        return _modelled(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, object]) -> DeviceInfo:
        return _modelled(DeviceType.Sim, opts)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int | None = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, numIpus, connectionType=connectionType)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        return [DeviceInfo(deviceType, numIpus, connectionType=connectionType, isAttached=False)]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """There is never a wait."""


def _modelled(kind: DeviceType, options: Mapping[str, object]) -> DeviceInfo:
    for name in options:
        if name not in MODEL_OPTIONS:
            raise popart_exception(
                f"a device has no option {name!r}; it has {', '.join(MODEL_OPTIONS)}"
            )
    return DeviceInfo(kind, int(str(options.get("numIPUs", 1))))
