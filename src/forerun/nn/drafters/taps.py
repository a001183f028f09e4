"""Which of the target's states a drafter reads."""

from forerun.errors import ForerunError
from forerun.nn.decoder import Dimensions


def default_taps(target: Dimensions) -> list[int]:
    """EAGLE-3's. They are distinct only with seven layers or more, so a smaller target gives its last three."""
    layers = target.layers
    return [2, layers // 2, layers - 3] if layers >= 7 else list(range(layers + 1))[-3:]


def checked_taps(listed: object, target: Dimensions, offset: int = 0) -> list[int]:
    """Checkpoints count as transformers' hidden states do, the last of which has had the final norm."""
    if not isinstance(listed, list) or not listed or not all(type(tap) is int for tap in listed):
        raise ForerunError(f"the target's layers must be a list of whole numbers, not {listed!r:.60}")
    taps = [tap + offset for tap in listed]
    if taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > target.layers:
        raise ForerunError(f"it reads the layers {listed!r:.60}, and the target has {target.layers}")
    return [target.final if tap == target.layers else tap for tap in taps]


def shifted(taps: object, offset: int) -> object:
    """To another way of counting layers. Anything but a list of numbers is left for `checked_taps` to refuse."""
    if not isinstance(taps, list):
        return taps
    return [tap + offset if type(tap) is int else tap for tap in taps]
