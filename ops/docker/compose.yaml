# Two peered servers, and a Prometheus that watches them on http://127.0.0.1:9090. In this directory:
#   docker compose up -d
#   docker compose exec south tidepost append notes@north --create '{"text": "hello"}'
#   docker compose exec north tidepost read notes@north
name: tidepost

x-server: &server
  image: tidepost:local
  pull_policy: never
  depends_on:
    setup:
      condition: service_completed_successfully
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Builds the image. On the first run it also makes both servers, and gives each the other's key.
  setup:
    image: tidepost:local
    pull_policy: build
    build:
      context: ../..
      dockerfile: ops/docker/Dockerfile
    # These mount points are not in the image, so the volumes may belong to root.
    user: "0:0"
    working_dir: /servers
    volumes: ["north:/servers/north", "south:/servers/south"]
    network_mode: none
    healthcheck:
      disable: true
    entrypoint: [sh, -euc]
    command:
      - |
        if [ -e north/.set-up ] && [ -e south/.set-up ]; then exit; fi
        for name in north south; do
          tidepost --dir "$$name" init --if-missing --name "$$name" --metrics 0.0.0.0:7402
        done
        tidepost --dir north peer add south --key "$$(tidepost --dir south id)" --address south:7400 --read '*' --append '*'
        tidepost --dir south peer add north --key "$$(tidepost --dir north id)" --address north:7400 --read '*' --append '*'
        chown -R 10001:10001 north south
        chmod 0700 north south
        touch north/.set-up south/.set-up

  north:
    <<: *server
    volumes: ["north:/var/lib/tidepost"]

  south:
    <<: *server
    volumes: ["south:/var/lib/tidepost"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - source: prometheus
        target: /etc/prometheus/prometheus.yml
    volumes:
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

configs:
  prometheus:
    content: |
      global:
        scrape_interval: 15s
        evaluation_interval: 15s
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: tidepost
          static_configs:
            - targets: ["north:7402", "south:7402"]

volumes:
  north:
  south:
  prometheus:
