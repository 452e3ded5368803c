import re
from typing import Any

from asgiref.sync import async_to_sync
from django import forms
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html_join

from scheduler_app.actions import inventory
from scheduler_app.backends.ssh.line import SshLine, fingerprint
from scheduler_app.errors import PYTHON_FIELD, BadInput
from scheduler_app.models import LIVE, Node, Worker
from scheduler_app.models.locks import lock_key, update_all
from scheduler_app.reports.text.node_facts import describe
from scheduler_app.reports.text.page_wording import for_page
from scheduler_app.spec.settings import MAX_WORKERS
from scheduler_app.units import counted


class NodeForm(forms.ModelForm):
    ssh = forms.CharField(
        label="SSH line",
        widget=forms.TextInput({"size": 80, "placeholder": "ssh -p 2222 root@host", "autofocus": True}),
        help_text="The line that logs in from the server, or a name from its ~/.ssh/config.",
    )
    name = forms.CharField(required=False, max_length=255, help_text="Its address if empty.")
    slots = forms.IntegerField(
        required=False,
        min_value=1,
        max_value=MAX_WORKERS,
        help_text="How many workers it may hold at once. If empty, one for each GPU, or 1.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.slots_follow_gpus or not self.instance.pk:
            self.initial["slots"] = None

    def clean_ssh(self) -> str:
        try:
            return str(SshLine.parse(self.cleaned_data["ssh"]))
        except BadInput as error:
            raise forms.ValidationError(str(error)) from None

    def clean(self) -> Any:
        lock_key("inventory")  # until the view has saved it
        given = self.cleaned_data
        if "ssh" in given and (given.get("name") == "" or self._name_is_outdated()):
            line = SshLine.parse(given["ssh"])
            others = Node.objects.exclude(pk=self.instance.pk).exclude(ssh="")
            if twin := next((node for node in others if SshLine.parse(node.ssh).same_login(line)), None):
                raise forms.ValidationError(f"That login is {twin} already. To add it twice, give a name.")
            given["name"] = inventory.free_name(line, self.instance)
        self.instance.slots_follow_gpus = given.get("slots") is None
        given["slots"] = given.get("slots") or self.instance.slots
        return super().clean()

    def _name_is_outdated(self) -> bool:
        """A name that was made from an address follows it."""
        if not self.instance.ssh or "name" in self.changed_data:
            return False
        before = SshLine.parse(self.instance.ssh).name
        was_made = re.fullmatch(rf"{re.escape(before)}(-\d+)?", self.instance.name)
        return bool(was_made) and SshLine.parse(self.cleaned_data["ssh"]).name != before


@admin.register(Node)
class NodeAdmin(admin.ModelAdmin):
    form = NodeForm
    list_display = ["name", "backend", "enabled", "workers", "last_check", "checked_at"]
    list_filter = ["backend", "enabled"]
    search_fields = ["name", "ssh"]
    actions = ["check_nodes", "disable", "enable", "forget_host_keys"]
    readonly_fields = ["last_check", "checked_at", "pinned_keys"]

    def get_fields(self, request: HttpRequest, obj: Node | None = None) -> Any:
        if obj and obj.backend != Node.Backend.INVENTORY:
            return ["backend", "ssh", *self.readonly_fields]
        return ["ssh", "name", "slots", "python", "folder", "enabled", *(self.readonly_fields if obj else [])]

    def has_change_permission(self, request: HttpRequest, obj: Node | None = None) -> bool:
        return _is_users_own(obj) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Node | None = None) -> bool:
        """A node in use is protected by its seats."""
        return _is_users_own(obj) and super().has_delete_permission(request, obj)

    def save_model(self, request: HttpRequest, node: Node, form: Any, change: bool) -> None:
        # Only what was edited: a check may have stored its findings, or a login its host key, meanwhile.
        node.save(update_fields={*form.changed_data, "name", "slots_follow_gpus"} if change else None)
        if {"ssh", "python", "slots"} & set(form.changed_data):
            # Not inside the view's transaction, which would hold up every run while a host is silent.
            transaction.on_commit(lambda: self._check(request, [node]))

    @admin.display
    def workers(self, node: Node) -> str:
        live = Worker.objects.filter(node=node, state__in=LIVE, run__state__in=LIVE)
        taken = max(node.seats.count(), live.count())  # A rented machine has no seats.
        return str(taken) if node.backend == Node.Backend.LOCAL else f"{taken} of {node.slots}"

    @admin.display
    def last_check(self, node: Node) -> str:
        if node.problem:
            return f"✗ {for_page(node.problem)}"
        return f"✓ {describe(node.known, PYTHON_FIELD)}" if node.known else "-"

    @admin.display(description="Host keys")
    def pinned_keys(self, node: Node) -> str:
        pins = ((name, fingerprint(key)) for name, key in node.host_keys.items())
        return format_html_join("", "<div>{} <code>{}</code></div>", pins) or "Pinned at the next login."

    @admin.action(description="Check selected nodes", permissions=["change"])
    def check_nodes(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        self._check(request, list(nodes))

    @admin.action(description="Disable selected nodes", permissions=["change"])
    def disable(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        count = update_all(nodes.filter(backend=Node.Backend.INVENTORY), enabled=False)
        self.message_user(request, f"Disabled {counted(count, 'node')}. Running workers go on.")

    @admin.action(description="Enable selected nodes", permissions=["change"])
    def enable(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        count = update_all(nodes.filter(backend=Node.Backend.INVENTORY), enabled=True)
        self.message_user(request, f"Enabled {counted(count, 'node')}.")

    @admin.action(description="Forget the host keys of selected nodes", permissions=["change"])
    def forget_host_keys(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        inventory.forget_host_keys(chosen := list(nodes))
        self._check(request, chosen)

    def _check(self, request: HttpRequest, nodes: list[Node]) -> None:
        async_to_sync(inventory.check_all)(nodes)
        for node in nodes:
            text = for_page(node.problem) or describe(node.known, PYTHON_FIELD)
            self.message_user(
                request, f"{node}: {text}", messages.ERROR if node.problem else messages.SUCCESS
            )


def _is_users_own(node: Node | None) -> bool:
    return node is None or node.backend == Node.Backend.INVENTORY
