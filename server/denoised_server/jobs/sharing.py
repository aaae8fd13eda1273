"""What differs between a server with a store of its own and a replica that shares one."""

from typing import Protocol

from denoised_server.jobs.live import LiveJob


class Sharing(Protocol):
    is_shared: bool

    @property
    def trouble(self) -> str | None:
        """Why no job can be accepted just now."""

    async def recover(self) -> None:
        """Bring in the stored jobs, so that they can be watched while the models load."""

    def begin(self) -> None:
        """The models are loaded: schedule those jobs."""

    def wind_down(self) -> None:
        """Leave queued jobs to other replicas, if there are any."""

    async def catch_up(self) -> bool:
        """Wait until the roster shows all that was committed before now. False if it cannot."""

    def hold(self, job: LiveJob) -> None:
        """The call that keeps an undetached job alive is now on this server."""

    async def leave(self) -> None: ...
