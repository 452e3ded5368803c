import scheduler_app.models.fields
from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("scheduler_app", "0008_fingerprint"),
    ]

    operations = [
        migrations.AddField(
            model_name="experiment",
            name="data",
            field=scheduler_app.models.fields.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="jobrun",
            name="sending",
            field=scheduler_app.models.fields.JSONField(default=dict),
        ),
    ]
