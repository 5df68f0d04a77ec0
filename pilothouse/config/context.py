"""[agents.NAME.context] and [agents.NAME.repeats]"""

from pilothouse.config.section import Section


class ContextConfig(Section):
    time: bool = False


class RepeatsConfig(Section):
    enabled: bool = True
