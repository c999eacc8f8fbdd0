global:
  scrape_interval: 2s

scrape_configs:
  - job_name: covey
    static_configs:
      - targets: ["127.0.0.1:9464"]
