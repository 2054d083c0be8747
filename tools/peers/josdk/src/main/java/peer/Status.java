package peer;

import com.fasterxml.jackson.annotation.JsonIgnoreProperties;
import io.fabric8.kubernetes.api.model.Condition;
import io.fabric8.kubernetes.api.model.ObjectMetaBuilder;
import io.fabric8.kubernetes.client.CustomResource;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.List;

/** The status of both kinds. */
@JsonIgnoreProperties(ignoreUnknown = true)
public record Status(Long observedGeneration, List<Condition> conditions) {
  /** Writes Ready and the observed generation, if either has changed, by applying `blank`. */
  static <P extends CustomResource<?, Status>> UpdateControl<P> report(
      P primary, P blank, boolean isReady) {
    var metadata = primary.getMetadata();
    var generation = metadata.getGeneration();
    var truth = isReady ? "True" : "False";
    if (primary.getStatus() != null && primary.getStatus().says(generation, truth)) {
      return UpdateControl.noUpdate();
    }
    var now = Instant.now().truncatedTo(ChronoUnit.SECONDS).toString();
    var reason = isReady ? "Reconciled" : "Waiting";
    var ready = new Condition(now, "", generation, reason, truth, "Ready");
    blank.setMetadata(
        new ObjectMetaBuilder()
            .withName(metadata.getName())
            .withNamespace(metadata.getNamespace())
            .build());
    blank.setStatus(new Status(generation, List.of(ready)));
    return UpdateControl.patchStatus(blank);
  }

  private boolean says(Long generation, String truth) {
    return generation.equals(observedGeneration)
        && conditions != null
        && conditions.stream()
            .anyMatch(it -> it.getType().equals("Ready") && it.getStatus().equals(truth));
  }
}
