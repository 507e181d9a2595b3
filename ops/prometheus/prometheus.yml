# Scrapes Tidepost servers and evaluates their alerts. See docs/deployment.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard find the servers by this job name.
  - job_name: tidepost
    static_configs:
      # The metrics.listen of each server.
      - targets: ["127.0.0.1:7402"]
