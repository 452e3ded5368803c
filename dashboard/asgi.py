import os

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
pages = get_asgi_application()  # sets Django up, which the imports below need

from channels.routing import ChannelNameRouter, ProtocolTypeRouter, URLRouter  # noqa: E402
from django.urls import re_path  # noqa: E402

from dashboard.accounts.sockets import guard  # noqa: E402
from dashboard.assets import with_static_files  # noqa: E402
from dashboard.feed import RunFeed, refuse  # noqa: E402
from scheduler_app.consumers import CHANNEL, SchedulerConsumer  # noqa: E402

websocket_urlpatterns = [re_path(r"^ws/runs/(?P<label>[0-9.]+)/$", RunFeed.as_asgi())]

application = ProtocolTypeRouter(
    {
        "http": with_static_files(pages),
        "websocket": guard(URLRouter([*websocket_urlpatterns, re_path("", refuse)])),
        "channel": ChannelNameRouter({CHANNEL: SchedulerConsumer.as_asgi()}),
    }
)
