# Choose one with --config NAME. A setting is a flag's name, and flags override it.

resnet18-cifar10: &resnet18-cifar10
  model: resnet18
  data: cifar10
  precision: "16.16"
  enable_stochastic_rounding: true
  norm_type: group
  norm_num_groups: 32
  optimizer: sgd
  momentum: 0.9
  weight_decay: 0.0005
  lr: 0.01
  lr_schedule: cosine
  warmup_epoch: 1
  epoch: 30
  micro_batch_size: 2
  gradient_accumulation: 32

resnet18-cifar10-pipelined:
  <<: *resnet18-cifar10
  pipeline_splits: [layer3/0]

# The ImageNet recipes take their hyper-parameters from Graphcore's CNN application.
resnet50: &resnet50
  model: resnet50
  data: imagenet
  precision: "16.16"
  enable_stochastic_rounding: true
  loss_scaling: 128
  eight_bit_io: true
  norm_type: batch
  optimizer: sgd_combined
  momentum: 0.9
  weight_decay: 0.0001
  label_smoothing: 0.1
  lr: 2.0
  lr_schedule: cosine
  lr_scheduler_freq: 16
  warmup_epoch: 5
  epoch: 100
  micro_batch_size: 18
  gradient_accumulation: 57
  replicas: 16
  seed: 42

resnet50-pod4:
  <<: *resnet50
  gradient_accumulation: 228
  replicas: 4

mobilenet-v3-small:
  model: mobilenet-v3-small
  data: imagenet
  precision: "16.16"
  enable_stochastic_rounding: true
  loss_scaling: 128
  eight_bit_io: true
  norm_type: batch
  optimizer: sgd_combined
  momentum: 0.9
  weight_decay: 0.00003
  label_smoothing: 0.1
  lr: 0.52
  lr_schedule: cosine
  warmup_epoch: 5
  epoch: 360
  micro_batch_size: 32
  gradient_accumulation: 32
  recompute_mode: auto
  seed: 42
