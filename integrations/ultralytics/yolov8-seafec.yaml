# yolov8 with seafec's layers, made by write_config from Ultralytics' layer table (AGPL-3.0).
# Open it after `import seafec.integrations.ultralytics`, or with `seafec yolo`.
nc: 80
scales: # depth, width, most channels
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 768]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.25, 512]

backbone:
  - [-1, 1, Conv, [64, 3, 2]] # 0
  - [-1, 1, Conv, [128, 3, 2]] # 1
  - [-1, 3, C2f_SEAFEC, [128, true, {scales: [3, 7, 11], alpha: 0.5}]] # 2
  - [-1, 1, Conv, [256, 3, 2]] # 3
  - [-1, 6, C2f_SEAFEC, [256, true, {scales: [3, 7, 11], alpha: 0.5}]] # 4
  - [-1, 1, Conv, [512, 3, 2]] # 5
  - [-1, 6, C2f_SEAFEC, [512, true, {scales: [3, 7, 11], alpha: 0.5}]] # 6
  - [-1, 1, Conv, [1024, 3, 2]] # 7
  - [-1, 3, C2f_SEAFEC, [1024, true, {scales: [3, 7, 11], alpha: 0.5}]] # 8
  - [-1, 1, SPPF, [1024, 5]] # 9

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 10
  - [[-1, 6], 1, Concat, [1]] # 11
  - [-1, 3, C2f, [512]] # 12
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 13
  - [[-1, 4], 1, Concat, [1]] # 14
  - [-1, 3, C2f, [256]] # 15
  - [-1, 1, Conv, [256, 3, 2]] # 16
  - [[-1, 12], 1, Concat, [1]] # 17
  - [-1, 3, C2f, [512]] # 18
  - [-1, 1, Conv, [512, 3, 2]] # 19
  - [[-1, 9], 1, Concat, [1]] # 20
  - [-1, 3, C2f, [1024]] # 21
  - [[15, 18, 21], 1, Detect, [nc]] # 22
