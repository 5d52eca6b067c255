- id: launcher-check
  name: check accelerate profiles
  description: Validates accelerate config files, and says where plain accelerate would differ.
  entry: launcher check
  language: python
  files: (accelerate|fsdp).*\.(ya?ml|json)$
  exclude: \.schema\.json$
