"""Since when a port has shown a sign of trouble. Only a sign that began with a slowdown can explain it."""

from msgspec import Struct

SAME_SPELL = 120  # seconds between two samples of one spell; a save can idle a port for that long
ESTABLISHED = 3  # samples after which a spell has a usual level
JUMP = 2.5  # times that level, twice in a row, is new trouble on top of the old
MEMORY = 8  # samples


class Spell(Struct, array_like=True, gc=False):
    since: float
    until: float
    level: float  # the mean of late
    samples: int = 1
    jumped_at: float = 0.0
    quiet: int = 0  # samples in a row that were busy and did not show the sign


def extended(spell: Spell | None, time: float, level: float) -> Spell:
    """Adds a sample that shows the sign. Returns the spell that it belongs to, which may be a new one."""
    if not spell or time - spell.until > SAME_SPELL or spell.quiet >= ESTABLISHED:
        return Spell(time, time, level)
    spell.until, spell.quiet = time, 0
    if spell.samples < ESTABLISHED or level <= JUMP * spell.level:
        spell.samples, spell.jumped_at = spell.samples + 1, 0.0
        spell.level += (level - spell.level) / min(spell.samples, MEMORY)
    elif spell.jumped_at:
        return Spell(spell.jumped_at, time, level, 2)
    else:
        spell.jumped_at = time
    return spell
