"""Driving the app from tests: by keys, and judged by what is on screen."""

import asyncio
import time
from contextlib import asynccontextmanager

from textual import events

from clusterq.app.application import ClusterqApp

WIDE, NARROW = (160, 45), (80, 24)


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen_text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        """As one paste, which is far quicker than a key at a time."""
        self.app.post_message(events.Paste(text))
        await self.until(lambda: text in self.app.focused.value)

    async def until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"not true within {seconds} s; on screen:\n{self.screen_text}"
            await asyncio.sleep(0.03)
        return result

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen_text for text in texts))

    async def stops_seeing(self, text):
        await self.until(lambda: text not in self.screen_text)

    async def refreshes_until(self, condition):
        """Without waiting for the app's own slow pace."""
        await self.until(lambda: condition() or self.app.queue.refresh())

    async def is_told(self, text):
        await self.until(lambda: any(text in note.message for note in self.app._notifications))


@asynccontextmanager
async def using(app=None, size=WIDE):
    async with (app or ClusterqApp()).run_test(size=size, notifications=True) as pilot:
        yield User(pilot)


def go_to_field(user, key):
    fields = user.app.screen.fields
    fields.move_to(fields.index_of(key))


async def fill(user, key, text):
    go_to_field(user, key)
    await user.press("enter")
    await user.type(text)
    await user.press("enter")


async def submitted_job(user):
    await user.until(lambda: user.app.current_mode == "jobs" and len(user.app.screen_stack) == 2)
    return user.app.screen.job.job.id
