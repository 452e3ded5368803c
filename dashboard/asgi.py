"""The ASGI application. Django is set up part way, since the later imports need it."""

# ruff: noqa: E402
import os

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
pages = get_asgi_application()

from channels.routing import ChannelNameRouter, ProtocolTypeRouter, URLRouter
from django.urls import re_path

from dashboard.accounts.sockets import guard
from dashboard.api.commands import CommandConsumer
from dashboard.assets import with_static_files
from dashboard.consumers import RunEventsConsumer, refuse
from dashboard.sweeper import with_sweeper
from scheduler_app.consumers import CHANNEL, SchedulerConsumer

websocket_urlpatterns = [
    re_path(r"^ws/runs/(?P<label>[0-9.]+)/$", RunEventsConsumer.as_asgi()),
    re_path(r"^ws/command/$", CommandConsumer.as_asgi()),
]

application = ProtocolTypeRouter(
    {
        "http": with_sweeper(with_static_files(pages)),
        "websocket": guard(URLRouter([*websocket_urlpatterns, re_path("", refuse)])),  # type: ignore[arg-type]
        "channel": ChannelNameRouter({CHANNEL: SchedulerConsumer.as_asgi()}),
    }
)
