# yolo11 with seafec's layers, made by write_config from Ultralytics' layer table (AGPL-3.0).
# Open it after `import seafec.integrations.ultralytics`, or with `seafec yolo`.
nc: 80
scales: # depth, width, most channels
  n: [0.5, 0.25, 1024]
  s: [0.5, 0.5, 1024]
  m: [0.5, 1.0, 512]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.5, 512]

backbone:
  - [-1, 1, Conv, [64, 3, 2]] # 0
  - [-1, 1, SEAFEC, [128, 3, 2, {scales: [3, 7, 11], alpha: 0.5}]] # 1
  - [-1, 2, C3k2, [256, false, 0.25]] # 2
  - [-1, 1, Conv, [256, 3, 2]] # 3
  - [-1, 2, C3k2, [512, false, 0.25]] # 4
  - [-1, 1, Conv, [512, 3, 2]] # 5
  - [-1, 2, C3k2, [512, true]] # 6
  - [-1, 1, Conv, [1024, 3, 2]] # 7
  - [-1, 2, C3k2, [1024, true]] # 8
  - [-1, 1, SPPF, [1024, 5]] # 9
  - [-1, 2, C2PSA, [1024]] # 10

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 11
  - [[-1, 6], 1, Concat, [1]] # 12
  - [-1, 2, C3k2, [512, false]] # 13
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 14
  - [[-1, 4], 1, Concat, [1]] # 15
  - [-1, 2, C3k2, [256, false]] # 16
  - [-1, 1, SEAFEC, [256, 3, 2, {scales: [3, 7, 11], alpha: 0.5}]] # 17
  - [[-1, 13], 1, Concat, [1]] # 18
  - [-1, 2, C3k2, [512, false]] # 19
  - [-1, 1, Conv, [512, 3, 2]] # 20
  - [[-1, 10], 1, Concat, [1]] # 21
  - [-1, 2, C3k2, [1024, true]] # 22
  - [[16, 19, 22], 1, Detect, [nc]] # 23
