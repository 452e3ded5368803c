from argparse import ArgumentParser
from typing import Any

from django.conf import settings

from scheduler_app.errors import BadInput
from scheduler_app.management.base import RoundhouseCommand

EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Command(RoundhouseCommand):
    help = "Serve the dashboard and run the scheduler."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="The address to listen on (127.0.0.1)")
        parser.add_argument("--port", type=int, default=8000, help="The port (8000); 0 picks a free one")
        parser.add_argument("--no-scheduler", action="store_true", help="Leave runs to a separate scheduler")

    def handle(self, *, host: str, port: int, no_scheduler: bool, **options: Any) -> None:
        if not 0 <= port <= 65535:
            raise BadInput(f"--port cannot be {port}. Give a number from 0 to 65535.")

        from dashboard import sweeper
        from dashboard.accounts.links import remember_origin, sign_in_path
        from dashboard.asgi import application
        from dashboard.server import WebServer
        from scheduler_app import consumers

        reachable = EVERY_ADDRESS.get(host, host)
        reachable = f"[{reachable}]" if ":" in reachable else reachable
        settings.ALLOWED_HOSTS.append(reachable)
        path = sign_in_path()

        def announce(port: int) -> None:
            origin = settings.ROUNDHOUSE_URL or f"http://{reachable}:{port}"
            remember_origin(origin)
            self.stdout.write(
                f"Roundhouse is listening on {host}, port {port}. Sign in with this link, which works once:"
                f"\n\n  {origin}{path}\n\nCtrl-C checkpoints the runs and stops the server."
            )
            self.stdout.flush()

        async def background() -> None:
            sweeping = sweeper.start()
            try:
                await (sweeping if no_scheduler else consumers.host(application))
            finally:
                sweeping.cancel()

        WebServer(application, host, port).serve(announce, background)
        self.warn_of_billing()
