# One server with PostgreSQL, Prometheus and Grafana. docs/deploying.md says how to write the passwords to .env.
name: tenure

x-tenure: &tenure
  build:
    context: ../../..
    dockerfile: ops/deploy/docker/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_DB: tenure
      POSTGRES_USER: tenure_owner
      POSTGRES_PASSWORD: ${OWNER_PASSWORD:?Set it in .env}
      SERVING_PASSWORD: ${SERVING_PASSWORD:?Set it in .env}
      FORENSIC_PASSWORD: ${FORENSIC_PASSWORD:?Set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./roles.sql:/docker-entrypoint-initdb.d/roles.sql:ro
    networks: [database]
    healthcheck:
      # This asks over TCP, because the temporary server that creates the roles listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tenure_owner, --dbname=tenure]
      interval: 2s
      retries: 60

  # This is the only Tenure container with the owner's password. The server's own role cannot change the log.
  setup:
    <<: *tenure
    entrypoint: [sh, /setup.sh]
    environment:
      TENURE_DATA_DIR: /tmp/setup
      TENURE_DATABASE_URL: postgresql://tenure_owner@postgres/tenure
      PGPASSWORD: ${OWNER_PASSWORD:?Set it in .env}
    volumes:
      - ./setup.sh:/setup.sh:ro
      - monitor:/monitor
    networks: [database]
    healthcheck:
      disable: true
    depends_on:
      postgres:
        condition: service_healthy

  tenure:
    <<: *tenure
    restart: unless-stopped
    environment:
      TENURE_DATABASE_URL: postgresql://tenure_serve@postgres/tenure
      PGPASSWORD: ${SERVING_PASSWORD:?Set it in .env}
      TENURE_ADMIN_HOST: 0.0.0.0
      TENURE_MODEL: ${TENURE_MODEL:-}
      TENURE_WITNESS: ${TENURE_WITNESS:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${TENANT_ADDRESS:-127.0.0.1}:8000:8000
      - 127.0.0.1:8001:8001
    volumes:
      - data:/data
      - checkpoints:/checkpoints
      - models:/models
    networks: [default, database]
    # This is longer than --drain-seconds and the closing of the log.
    stop_grace_period: 60s
    ulimits:
      core: 0 # A core dump would put tenants' KV on disk.
    depends_on:
      setup:
        condition: service_completed_successfully

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../alerts.yml:/etc/prometheus/alerts.yml:ro
      - monitor:/monitor:ro
      - prometheus:/prometheus
    depends_on:
      setup:
        condition: service_completed_successfully

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Set it in .env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/tenure.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/tenure.yml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

networks:
  database:
    internal: true

volumes:
  data:
  checkpoints:
  models:
  monitor:
  postgres:
  prometheus:
  grafana:
