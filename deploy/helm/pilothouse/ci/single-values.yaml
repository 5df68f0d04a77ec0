# One of each, with all that is optional turned off.
image:
  repository: registry.example.com/pilothouse
  tag: "1"
config: |
  [models.main]
  model = "gpt-6-luna"
session: { replicas: 1 }
runner: { replicas: 1 }
tools: { replicas: 1 }
judge: { replicas: 1, autoscaling: { enabled: false } }
workspace: { existingClaim: files, accessMode: ReadWriteOnce }
migration: { enabled: false }
disruptionBudget: { enabled: false }
networkPolicy: { enabled: false }
metrics: { annotations: false }
