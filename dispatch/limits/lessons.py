"""Keeping what was learnt on `control`, for other workers and for the next start."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

from msgspec.structs import replace

from ...schemas.settings.fields import DAY_S
from ...schemas.settings.routes import Route
from ...schemas.stored.control import Cluster, Lessons
from ...schemas.stored.lessons import Lesson
from ..call import Step
from .quota import Quota

# Long enough for a weekly job to find what it learnt the last time.
_UNUSED_S = 8 * DAY_S
# Callers choose model names, and some servers answer to any. The latest used are kept.
_MAX_MODELS = 100
# A new pace is told at once. All else can wait this long.
_GAP_S = 5
_NOTHING = Lesson()


class LessonBook:
    """Each route's lessons are one record, so writing it again is also how they are forgotten."""

    def __init__(self, routes: Mapping[str, Route], cluster: Cluster) -> None:
        self._cluster = cluster
        self._accounts = {name: _account(route) for name, route in routes.items()}
        self._written_at: dict[str, float] = {}

    def find(self, step: Step, now: float) -> Lesson | None:
        lesson = self._stored(step.route).get(step.model)
        return lesson if lesson and now - lesson.used_at < _UNUSED_S else None

    def _stored(self, route: str) -> Mapping[str, Lesson]:
        stored = self._cluster.lessons.get(route)
        return stored.models if stored and stored.account == self._accounts.get(route) else {}

    def changes(self, quotas: Iterable[Quota], now: float) -> Iterator[Lessons]:
        """The records that must now be published."""
        news: dict[str, dict[str, Lesson]] = {}
        for quota in quotas:
            if quota.has_answered and (lesson := self._news_of(quota, now)):
                news.setdefault(quota.step.route, {})[quota.step.model] = lesson
        for route, stored in self._cluster.lessons.items():
            unused = any(now - each.used_at > _UNUSED_S for each in stored.models.values())
            if unused and self._is_due(route, now):
                news.setdefault(route, {})
        for route, changed in news.items():
            self._written_at[route] = now
            used = [
                (model, lesson)
                for model, lesson in {**self._stored(route), **changed}.items()
                if now - lesson.used_at <= _UNUSED_S and replace(lesson, used_at=0) != _NOTHING
            ]
            used.sort(key=lambda each: -each[1].used_at)
            account = self._accounts.get(route, "")
            yield Lessons(route=route, account=account, models=dict(used[:_MAX_MODELS]))

    def _is_due(self, route: str, now: float) -> bool:
        return now - self._written_at.get(route, 0) >= _GAP_S

    def _news_of(self, quota: Quota, now: float) -> Lesson | None:
        lesson, told = quota.lesson(), quota.told
        if lesson.pace == told.pace:
            same = replace(lesson, used_at=told.used_at) == told
            # A pace lapses after an idle minute, so a restart must know that there was none.
            stale = lesson.used_at - told.used_at > (30 if lesson.pace else 3600)
            if same and (not stale or replace(lesson, used_at=0) == _NOTHING):
                return None
            if not self._is_due(quota.step.route, now):
                return None
        quota.told = lesson
        return lesson


def _account(route: Route) -> str:
    """What was learnt does not hold for a route that now leads elsewhere, or has other limits."""
    named = {"base_url", "api_key_env", "rpm", "tpm", "max_concurrency", "limits", "read_timeout_s"}
    named |= {"api_key_file"} if route.api_key_file else set()
    return sha256(route.model_dump_json(include=named).encode()).hexdigest()[:16]
