# Choose one with --config NAME. A setting is a flag's name, and flags override it.

resnet18: &resnet18
  model: resnet18
  precision: "16.16"
  eight_bit_io: true
  micro_batch_size: 4
  device_iterations: 4
  iterations: 20

resnet50:
  <<: *resnet18
  model: resnet50

efficientnet-b0:
  <<: *resnet18
  model: efficientnet-b0

mobilenet-v3-small:
  <<: *resnet18
  model: mobilenet-v3-small

mobilenet-v3-large:
  <<: *resnet18
  model: mobilenet-v3-large
