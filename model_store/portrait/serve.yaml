labels: [background, person]
description: A small starter model for people near the camera, from MediaPipe Selfie Segmentation
license: Apache-2.0
