"""OpenTelemetry's real SDK, exporting to memory."""

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Collector:
    """Stands in for the global providers, which a process may set only once."""

    def __init__(self, monkeypatch):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)
        monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
        self.tracer = tracers.get_tracer("test")

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    @property
    def calls(self):
        return [span for span in self.spans if "gen_ai.operation.name" in span.attributes]

    @property
    def attempts(self):
        return [span for span in self.spans if span.name == "attempt"]

    def metrics(self):
        (resource,) = self._reader.get_metrics_data().resource_metrics
        return {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}

    def everything(self):
        return "".join([*(span.to_json() for span in self.spans), self._reader.get_metrics_data().to_json()])
