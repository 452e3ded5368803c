from typing import Any

from django.contrib.auth.backends import ModelBackend


class RoleBackend(ModelBackend):
    """Staff hold every permission."""

    def has_perm(self, user_obj: Any, perm: str, obj: Any = None) -> bool:
        return (user_obj.is_active and user_obj.is_staff) or super().has_perm(user_obj, perm, obj)

    def has_module_perms(self, user_obj: Any, app_label: str) -> bool:
        return (user_obj.is_active and user_obj.is_staff) or super().has_module_perms(user_obj, app_label)
