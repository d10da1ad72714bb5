"""The compiled templates of each source, for a worker."""

from __future__ import annotations

from ..events.public import Source
from ..settings.sources import EventSource, Pipeline
from .rendering import Renderer
from .topic import TopicRenderer


class Renderers:
    def __init__(self) -> None:
        self._by_name: dict[str, Renderer] = {}

    def of(self, source: Source, settings: EventSource) -> Renderer:
        """Compiled again when the settings change. Raises SetupError if a template is wrong."""
        renderer = self._by_name.get(source.name)
        if renderer is None or renderer.source is not settings:
            if isinstance(settings, Pipeline):
                renderer = TopicRenderer(source.pipeline or "", settings)
            else:
                renderer = Renderer(f"webhooks.{source.name}", settings)
            self._by_name[source.name] = renderer
        return renderer
