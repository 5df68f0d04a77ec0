image:
  repository: registry.example.com/pilothouse
config: |
  [models.main]
  model = "gpt-6-luna"
