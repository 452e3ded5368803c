from django.apps import AppConfig
from django.db.backends.signals import connection_created


class SchedulerConfig(AppConfig):
    name = "scheduler_app"
    verbose_name = "Roundhouse"

    def ready(self) -> None:
        from scheduler_app.models.connections import set_up

        connection_created.connect(set_up)
