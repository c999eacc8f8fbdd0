global:
  scrape_interval: 15s
  evaluation_interval: 15s
  # Alerts link to runbooks.md under this address. Give that of docs/ in your copy of covey.
  # external_labels: {docs: "https://git.example/covey/blob/main/docs"}

rule_files: [alerts.yml]

scrape_configs:
  # One target for each launcher. DNS finds them all after `docker compose up --scale agents=3`.
  - job_name: covey
    dns_sd_configs:
      - {names: [agents], type: A, port: 9464}
