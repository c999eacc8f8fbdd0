apiVersion: 1
providers:
  - name: covey
    folder: covey
    type: file
    options: {path: /etc/grafana/dashboards}
