from fabricwatch.events import Event
from fabricwatch.parsing.tables import Tables


class SonicTools:
    def __init__(self, tables: Tables, source: str) -> None:
        self._tables, self._source = tables, source

    def line(self, text: str, number: int) -> list[Event] | None:
        return None

    def document(self, document: object, number: int) -> list[Event] | None:
        return None

    def close(self) -> list[Event]:
        return []
