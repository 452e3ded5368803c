from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.forms import AdminUserCreationForm, UserChangeForm
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from dashboard.accounts import links, rules
from dashboard.accounts.models import Token
from scheduler_app.admin.records import DeleteOnlyAdmin

admin.site.unregister([User, Group])

ROLE_FIELDS = ("Role", {"fields": ["role", "run_local", "rent", "use_ray"]})


class RoleForm(forms.ModelForm):
    role = forms.ChoiceField(
        choices=[
            (rules.Role.VIEWER, "Viewer: looks at everything"),
            (rules.Role.MEMBER, "Member: also submits, and changes their own experiments"),
            (rules.Role.STAFF, "Staff: does everything, here too"),
        ],
        widget=forms.RadioSelect,
        initial=rules.Role.VIEWER,
    )
    run_local = forms.BooleanField(
        required=False,
        label="This member may run jobs on the server itself",
        help_text="Such a job can read and change the database, so trust them as you trust staff.",
    )
    rent = forms.BooleanField(
        required=False, label="This member may rent machines", help_text="That spends the server's credit."
    )
    use_ray = forms.BooleanField(
        required=False,
        label="This member may run jobs on the Ray cluster",
        help_text="Such a job can take over the cluster and this server, so trust them as you trust staff.",
    )
    editor: Any  # who is filling in the form

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial.update(rules.assigned(self.instance))

    def clean(self) -> Any:
        chosen = self.cleaned_data
        if self.instance == self.editor and not (chosen.get("role") == "staff" and chosen.get("is_active")):
            raise forms.ValidationError("That would lock you out. Ask other staff to change your account.")
        return super().clean()


class PersonChangeForm(RoleForm, UserChangeForm):
    pass


class PersonCreationForm(RoleForm, AdminUserCreationForm):
    pass


@admin.register(User)
class PersonAdmin(UserAdmin):
    form = PersonChangeForm
    add_form = PersonCreationForm
    add_fieldsets = [
        (None, {"fields": ["username", "email", "usable_password", "password1", "password2"]}),
        ROLE_FIELDS,
    ]
    fieldsets = [(None, {"fields": ["username", "email", "password", "is_active"]}), ROLE_FIELDS]  # type: ignore[list-item]
    list_display = ["username", "email", "role", "is_active", "last_login"]
    list_filter = ["is_staff", "is_active"]
    actions = ["make_links"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return super().get_queryset(request).prefetch_related("user_permissions")

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)  # a new class on each call
        form.editor = request.user
        return form

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        rules.assign(form.instance, **{name: form.cleaned_data[name] for name in RoleForm.declared_fields})

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return obj != request.user and super().has_delete_permission(request, obj)

    @admin.display
    def role(self, user: User) -> str:
        held = rules.assigned(user)
        extras = {"run_local": "runs on the server", "rent": "rents", "use_ray": "uses Ray"}
        return ", ".join([held["role"], *(text for name, text in extras.items() if held[name])])

    @admin.action(description="Make one-time sign-in links", permissions=["change"])
    def make_links(self, request: HttpRequest, users: QuerySet[User]) -> HttpResponse:
        made = {user: request.build_absolute_uri(links.sign_in_path(user)) for user in users}
        context = self.admin_site.each_context(request) | {"title": "Sign-in links", "links": made}
        return TemplateResponse(request, "accounts/links.html", context)


@admin.register(Token)
class TokenAdmin(DeleteOnlyAdmin):
    """For seeing and revoking. People make their own."""

    list_display = ["name", "user", "beginning", "created_at", "used_at"]
    exclude = ["digest"]
    search_fields = ["name", "user__username", "beginning"]
