# Three NATS nodes, a launcher with its agents, a gateway, Prometheus and Grafana. See docs/deployment.md.
name: covey

x-nats-environment: &nats-environment
  NATS_PASSWORD: '"${COVEY_PASSWORD:?Set it in deploy/.env, for example to `openssl rand -hex 24`}"'
  NATS_ROUTE_PASSWORD: '"${ROUTE_PASSWORD:?Set it in deploy/.env, in letters and digits only}"'
  NATS_ROUTES: >-
    ["nats://route:${ROUTE_PASSWORD}@nats-0:6222",
    "nats://route:${ROUTE_PASSWORD}@nats-1:6222",
    "nats://route:${ROUTE_PASSWORD}@nats-2:6222"]

x-nats: &nats
  image: nats:2.15.1-alpine
  command: [nats-server, --config, /etc/nats/nats.conf]
  restart: unless-stopped
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    start_period: 60s

services:
  nats-0:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-0}
    volumes: ["./nats/nats.conf:/etc/nats/nats.conf:ro", "nats-0:/data"]
    ports: ["127.0.0.1:4222:4222"]
  nats-1:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-1}
    volumes: ["./nats/nats.conf:/etc/nats/nats.conf:ro", "nats-1:/data"]
    ports: ["127.0.0.1:4223:4222"]
  nats-2:
    <<: *nats
    environment: {<<: *nats-environment, NATS_NAME: nats-2}
    volumes: ["./nats/nats.conf:/etc/nats/nats.conf:ro", "nats-2:/data"]
    ports: ["127.0.0.1:4224:4222"]

  agents: &agents
    image: covey:0.2.0
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [up, /app/fleet.toml]
    environment: &bus
      COVEY_URL: nats://nats-0:4222,nats://nats-1:4222,nats://nats-2:4222
      COVEY_USER: covey
      COVEY_PASSWORD: ${COVEY_PASSWORD}
    depends_on:
      nats-0: {condition: service_healthy}
      nats-1: {condition: service_healthy}
      nats-2: {condition: service_healthy}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 60s

  gateway:
    <<: *agents
    image: covey-gateway:0.2.0  # two services cannot build under one name
    command: [gateway, --host, 0.0.0.0, --port, "8420"]
    environment:
      <<: *bus
      COVEY_GATEWAY_TOKEN: ${COVEY_GATEWAY_TOKEN:?Set it in deploy/.env, to 16 characters or more}
    depends_on:
      agents: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8420/readyz')"]
    ports: ["127.0.0.1:8420:8420"]

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped  # it has no password, so only Grafana reaches it

  grafana:
    image: grafana/grafana:12.3.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes: {nats-0: {}, nats-1: {}, nats-2: {}, prometheus: {}, grafana: {}}
