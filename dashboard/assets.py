"""Static files, served from where they are installed: there is no collectstatic step."""

from importlib import metadata, resources
from typing import Any

from django.conf import settings
from django.contrib.staticfiles.finders import find, get_finders
from servestatic import ServeStaticASGI, utils

PLOTLY_SCRIPT = f"plotly/plotly-{metadata.version('plotly')}.min.js"

utils.ASGI_BLOCK_SIZE = 1 << 20  # each block is a trip to a thread, and plotly.js has 570 of the default size


def with_static_files(application: Any) -> Any:
    served = ServeStaticASGI(
        application,
        allow_all_origins=False,
        immutable_file_test=lambda path, url: url.endswith(PLOTLY_SCRIPT),  # its name has its version
    )
    for finder in get_finders():
        for name, storage in finder.list([]):
            served.add_file_to_dictionary(settings.STATIC_URL + name, storage.path(name))
    plotly_js = resources.files("plotly") / "package_data" / "plotly.min.js"
    served.add_file_to_dictionary(settings.STATIC_URL + PLOTLY_SCRIPT, str(plotly_js))
    # Browsers ask for this beside a plain file, such as a kept log.
    served.add_file_to_dictionary("/favicon.ico", str(find("dashboard/logo.svg")))
    return served
