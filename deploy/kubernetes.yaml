# For the Dask operator. It needs the image from deploy/Dockerfile in your registry, a claim named
# "indexes" that every pod can read, and a secret for each role:
#   deploy/cluster.sh certificates
#   kubectl create secret generic mgknn-scheduler --from-file=tls/scheduler.yaml
#   kubectl create secret generic mgknn-worker --from-file=tls/worker.yaml
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: mgknn
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: &image registry.example/mgknn:0.1.0
          args:
            - scheduler
            - --tls
            - /run/tls
            - --host
            - 0.0.0.0
            - --serve
            - products=/indexes/products.index
            # This port has no TLS. Prometheus needs it, and so does the operator to scale down.
            # To open it to those whom the policy below lets in, add:
            # - --metrics
            # - 0.0.0.0:8787
          env:
            - {name: DASK_CONFIG, value: /run/tls/scheduler.yaml}
          ports:
            - {name: tcp-comm, containerPort: 8786}
          readinessProbe:
            exec:
              command: [mgknn, status, "--scheduler=tls://127.0.0.1:8786"]
            periodSeconds: 15
            timeoutSeconds: 20
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - from urllib.request import urlopen; urlopen("http://127.0.0.1:8787/health")
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: indexes, mountPath: /indexes, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: mgknn-scheduler, defaultMode: 288} # 0440
        - &indexes
          name: indexes
          persistentVolumeClaim: {claimName: indexes, readOnly: true}
        - &scratch
          name: scratch
          emptyDir: {}
    # For the workers, which have to reach the scheduler before it can be ready.
    service:
      type: ClusterIP
      publishNotReadyAddresses: true
      selector:
        dask.org/cluster-name: mgknn
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787}

  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time for a worker to hand over its last copies.
      terminationGracePeriodSeconds: 120
      securityContext: *pod-security
      containers:
        - name: worker
          image: *image
          args: [workers, $(DASK_SCHEDULER_ADDRESS), --tls, /run/tls]
          env:
            # Left unset, the operator would put a tcp:// address here.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://mgknn-scheduler:8786"}
            # GKE mounts the driver's libraries here, and does not tell the loader.
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            # A pod that cannot use its GPU fails, instead of serving from the CPU.
            - {name: DASK_MGKNN__REQUIRE_GPU, value: "true"}
          # No probes: mgknn and the nanny replace a stuck worker, and keep its copies meanwhile.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext: *container-security
          volumeMounts: *mounts
      volumes:
        - name: tls
          secret: {secretName: mgknn-worker, defaultMode: 288}
        - *indexes
        - *scratch
---
# For clients. It has an endpoint only while every published index can answer.
apiVersion: v1
kind: Service
metadata:
  name: mgknn
spec:
  selector:
    dask.org/cluster-name: mgknn
    dask.org/component: scheduler
  ports:
    - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mgknn-members
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: mgknn}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: mgknn}
---
# Other pods reach only the scheduler, and only if they are labelled.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mgknn-visitors
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: mgknn, dask.org/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {mgknn-access: client}
      ports:
        - {port: 8786}
    - from:
        - podSelector:
            matchLabels: {mgknn-access: metrics}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
      ports:
        - {port: 8787}
