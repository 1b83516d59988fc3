global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tenure
    authorization:
      credentials_file: tenure.key # the api_key from: tenure admins create prometheus --role monitor
    # scheme: https, if the server has a certificate
    static_configs:
      - targets: ["127.0.0.1:8001"]
