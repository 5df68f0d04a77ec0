"""[webhooks.NAME]"""

from pilothouse.config.section import HttpUrl, Section, VariableName


class WebhookConfig(Section):
    url: HttpUrl
    secret_env: VariableName
