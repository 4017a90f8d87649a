labels: [lesion]
