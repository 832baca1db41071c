ARG PYTHON=python:3.14-slim-bookworm

FROM ${PYTHON} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv --without-pip /opt/gradstitch
# The libraries get a layer of their own, so that a change to the code does not install them again.
COPY requirements.lock ./
RUN pip --python /opt/gradstitch/bin/python install --require-hashes --only-binary :all: -r requirements.lock
COPY pyproject.toml README.md ./
COPY schemas schemas
COPY engine engine
COPY service service
RUN pip --python /opt/gradstitch/bin/python install --no-deps .

FROM ${PYTHON}
COPY --from=build /opt/gradstitch /opt/gradstitch
ENV PATH=/opt/gradstitch/bin:$PATH
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz', timeout=4)"]
ENTRYPOINT ["gradstitch"]
# This address needs GRADSTITCH_TOKEN, or GRADSTITCH_ALLOW_UNAUTHENTICATED=1.
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
