"""The instants that a cron expression names in a time zone, as whole seconds since 1970."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from chordal_shared.errors import Refused

BAD_SCHEDULE = "CH-1060"
_LONGEST = 500
_LARGEST_CHANGE = 3 * 3600
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Timetable:
    def __init__(self, cron: str, zone: str) -> None:
        try:
            self._zone = ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            message = f"there is no time zone {zone!r:.100}; give a name such as Europe/Paris or UTC"
            raise Refused(message, code=BAD_SCHEDULE) from None
        fields = _NICKNAMES.get(cron.strip(), cron).split()
        try:
            if len(cron) > _LONGEST:
                raise CronSimError(f"it is longer than {_LONGEST} characters")
            self._cron = CronSim(" ".join(fields), datetime(2000, 1, 1))
        except CronSimError as error:
            message = (
                f"cron expression {cron!r:.100}: {str(error).lower()}. "
                "It is MINUTE HOUR DAY MONTH WEEKDAY, with SECOND before them if you wish"
            )
            raise Refused(message, code=BAD_SCHEDULE) from None
        self._seconds, self._minutes = sorted(self._cron.seconds), " ".join(fields[-5:])
        self._fixed = not any(field.startswith("*") for field in fields[-5:-3])

    def in_words(self) -> str:
        return self._cron.explain()

    def local(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, self._zone)

    def moment(self, instant: int) -> datetime:
        """The local time that a run stands for. A skipped one keeps its day, though it runs on the next."""
        local, before = self.local(instant), self.local(instant - 1)
        if self._fixed and local.date() > before.date() and local.utcoffset() != before.utcoffset():
            named = next(CronSim(self._minutes, before.replace(tzinfo=None)), None)
            if named and named.date() == before.date():
                return named.replace(tzinfo=self._zone)
        return local

    def readings(self, wall: datetime) -> list[int]:
        """The instants that a time with no zone may mean. They differ when the clocks change."""
        return [int(wall.replace(tzinfo=self._zone, fold=fold).timestamp()) for fold in (0, 1)]

    def start_of(self, day: date) -> int:
        """The first instant whose run would stand for this day."""
        midnight = self.readings(datetime(day.year, day.month, day.day))[0]
        return midnight + (self.moment(midnight).date() < day)

    def before(self, instant: int) -> int | None:
        """The time before this one, if there is one in the four years before it."""
        first = self.after(instant - 4 * 366 * 86400)
        return self.latest(first, instant - 1) if first is not None and first < instant else None

    def after(self, instant: float) -> int | None:
        """None if there is no time in the next fifty years."""
        # If the clocks are about to go back, times that they have already shown will come again.
        offsets = {self.local(instant + ahead).utcoffset() or timedelta() for ahead in (-60, _LARGEST_CHANGE)}
        start = datetime.fromtimestamp(int(instant) - 60, UTC).replace(tzinfo=None)
        # Two from each, since the minute that has just begun may come again after the next one has.
        found = (time for offset in offsets for time in islice(self._from(start + offset, instant), 2))
        return min(found, default=None)

    def latest(self, first: int, now: float) -> int:
        """The last time that has come, given one that has. It takes no longer for a long gap."""
        latest, end = first, int(now)
        while latest < end:
            middle = (latest + end) // 2
            following = self.after(middle)
            if following is not None and following <= end:
                latest = following
            else:
                end = middle
        return latest

    def _from(self, wall: datetime, instant: float) -> Iterator[int]:
        # cronsim is given wall times only. With a zone, it goes wrong where clocks change off the hour.
        for minute in CronSim(self._minutes, wall):
            for start in self._instants(minute):
                if later := [start + second for second in self._seconds if start + second > instant]:
                    yield later[0]
                    break

    def _instants(self, wall: datetime) -> list[int]:
        """A fixed time of day comes exactly once, even if the clocks skip it or repeat it."""
        first, second = (int(wall.replace(tzinfo=self._zone, fold=fold).timestamp()) for fold in (0, 1))
        if first <= second:
            return [first] if self._fixed else [first, second]
        minutes = range(second, first + 1, 60) if self._fixed else ()
        return [minute for minute in minutes if self.local(minute).replace(tzinfo=None) > wall][:1]
