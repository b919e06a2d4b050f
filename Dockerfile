# An image for `ftlaunch submit --to kubernetes`. It has not been built: the project's tests have no Docker engine.
#
#   docker build --tag REGISTRY/ftlaunch . && docker push REGISTRY/ftlaunch
#
# PyPI's torch brings CUDA's libraries, and the cluster brings the driver. Triton needs gcc to launch its kernels.
FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY launcher /src/launcher
COPY recipes /src/recipes
COPY configs /src/configs
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[s3]"
WORKDIR /workspace
ENTRYPOINT ["ftlaunch"]
