# For the Dask operator. It needs the image from deploy/Dockerfile in your registry, a claim named
# "indexes" that every pod can read, one named "collections" that every pod can write, and secrets:
#   deploy/cluster.sh certificates
#   kubectl create secret generic mgknn-scheduler --from-file=tls/scheduler.yaml
#   kubectl create secret generic mgknn-worker --from-file=tls/worker.yaml
#   kubectl create secret generic mgknn-client --from-file=tls/client.yaml
#   kubectl create secret generic mgknn-keys --from-literal=MGKNN_API_KEY="$(openssl rand -hex 32)"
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
            - {name: collections, mountPath: /collections}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: mgknn-scheduler, defaultMode: 288} # 0440
        - &indexes
          name: indexes
          persistentVolumeClaim: {claimName: indexes, readOnly: true}
        - &collections
          name: collections
          persistentVolumeClaim: {claimName: collections}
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
        - *collections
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
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mgknn-http}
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mgknn-http
spec:
  replicas: 4
  selector:
    matchLabels: &http {app.kubernetes.io/name: mgknn-http}
  template:
    metadata:
      labels: *http
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause below, and then as long as a request may take.
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: http
          image: registry.example/mgknn:0.1.0
          # This has no TLS. End that at an ingress, or mount a TLS secret and add --https.
          args:
            - http
            - tls://mgknn-scheduler:8786
            - --tls
            - /run/tls
            - --http
            - /collections
            - --host
            - 0.0.0.0
          envFrom:
            - secretRef: {name: mgknn-keys}
          ports:
            - {name: http, containerPort: 6333}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          # Requests still arrive until the service has heard that the pod is going.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: collections, mountPath: /collections}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: mgknn-client, defaultMode: 288}
        - name: collections
          persistentVolumeClaim: {claimName: collections}
        - name: scratch
          emptyDir: {}
---
# For applications, which need only an API key.
apiVersion: v1
kind: Service
metadata:
  name: mgknn-http
spec:
  selector: {app.kubernetes.io/name: mgknn-http}
  ports:
    - {name: http, port: 6333, targetPort: http}
