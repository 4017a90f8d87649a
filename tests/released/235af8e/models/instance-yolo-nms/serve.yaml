labels: [disc, block, wedge]
