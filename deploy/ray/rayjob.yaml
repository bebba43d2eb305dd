# The scale test as a KubeRay job: 2 and then 4 real workers, on a cluster that exists only while it runs.
# Set working_dir to a zip of this repository, with everything in one top folder, then:
#   kubectl apply -f deploy/ray/rayjob.yaml
#   kubectl logs -f job/kvtier-scale-test
# result.json and report.html stay on the claim.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvtier-scale-test
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvtier-scale-test
spec:
  entrypoint: >-
    python deploy/ray/scale_test.py
    --model HuggingFaceTB/SmolLM2-135M-Instruct --gpus 1 --workers 2,4
    --rate 10,20 --duration 120 --block-tokens 128 --event 60:kill:1
    --at-most ttft_p99_s=2 --out /results
  runtimeEnvYAML: |
    working_dir: https://example.com/kvtier.zip
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 7200
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: # this Ray does not start without a token, which KubeRay makes from version 1.5.1 on
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # so it gets no router, worker or load generator
      template:
        spec:
          securityContext:
            fsGroup: 100 # the group of the image's user
          containers:
            - name: ray-head
              image: rayproject/ray:2.61.0-py311
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim:
                claimName: kvtier-scale-test
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: rayproject/ray:2.61.0-py311-gpu
                resources:
                  limits: {cpu: 6, memory: 16Gi, nvidia.com/gpu: 1}
