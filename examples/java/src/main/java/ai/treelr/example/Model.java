package ai.treelr.example;

import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.TensorInfo;
import ai.treelr.example.Scorer.Batch;
import ai.treelr.example.Scorer.Layout;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Pattern;

/** One loaded file, checked against its golden rows. */
final class Model implements AutoCloseable {
  private static final int FORMAT_VERSION = 2;
  private static final int GOLDEN_VERSION = 1;
  private static final OrtEnvironment ENV = OrtEnvironment.getEnvironment();
  private static final Pattern NUMBER = Pattern.compile("[-+.eE ]*[0-9][-+.eE 0-9]*");

  final Layout layout;
  final Scorer.ModelInfo info;
  private final OrtSession.SessionOptions sessionOptions = new OrtSession.SessionOptions();
  private OrtSession session;
  private ModifiedUtf8 utf8;
  private final Inputs inputs;
  private final Set<String> output;

  Model(Path file, Scorer.Options options) throws IOException, OrtException {
    try {
      sessionOptions.setIntraOpNumThreads(options.threadsPerCall());
      if (options.kernelLibrary() != null) {
        sessionOptions.registerCustomOpLibrary(options.kernelLibrary().toAbsolutePath().toString());
      }
      // One read, so that the graph, its columns and its golden rows all come from the same version of the file.
      session = ENV.createSession(Files.readAllBytes(file), sessionOptions);
      Map<String, String> metadata = session.getMetadata().getCustomMetadata();
      if (!metadata.containsKey("treelr.format")) {
        throw new IllegalArgumentException(file + " was not written by treelr-export");
      }
      JsonObject format = versioned(metadata, "treelr.format", FORMAT_VERSION);

      JsonObject names = JsonParser.parseString(metadata.get("treelr.inputs")).getAsJsonObject();
      Layout own = new Layout(strings(names.get("X")), strings(names.get("X_text")), strings(names.get("X_int")));
      layout = options.layout() != null ? options.layout() : options.intIds() ? own : withIdsAsText(own, format);
      boolean float64 = ((TensorInfo) session.getInputInfo().get("X").getInfo()).type == OnnxJavaType.DOUBLE;
      utf8 = new ModifiedUtf8(session);
      inputs = new Inputs(own, layout, float64, utf8);

      List<String> classes = strings(JsonParser.parseString(metadata.get("treelr.classes")));
      String name = classes.isEmpty() ? "prediction" : "probabilities";
      output = Set.of(name);
      int width = (int) ((TensorInfo) session.getOutputInfo().get(name).getInfo()).getShape()[1];
      String hash = JsonParser.parseString(metadata.get("treelr.source")).getAsJsonObject().get("hash").getAsString();
      String engine = runsOnKernel(metadata.get("treelr.probe")) ? "kernel" : "onnxruntime";
      int goldenRows = checkGoldenRows(metadata, options.fill(), own.text(), width);
      info = new Scorer.ModelInfo(hash, engine, classes, width, goldenRows);
    } catch (IOException | OrtException | RuntimeException error) {
      close();
      throw error;
    }
  }

  float[] score(Batch batch) throws OrtException {
    return score(batch, Map.of());
  }

  /** {@code replaced} is written over X_text, by index. */
  private float[] score(Batch batch, Map<Integer, String> replaced) throws OrtException {
    if (batch.numbers().length != (long) batch.rows() * layout.numbers().size()
        || batch.text().length != (long) batch.rows() * layout.text().size()
        || batch.ids().length != (long) batch.rows() * layout.ids().size()) {
      throw new IllegalArgumentException("The batch does not hold one value for each row and column of the layout");
    }
    if (batch.rows() == 0) {
      return new float[0];
    }
    try (OnnxTensor x = inputs.numberTensor(batch);
        OnnxTensor text = inputs.textTensor(batch, replaced);
        OnnxTensor ids = inputs.idTensor(batch);
        var result = session.run(feed(x, text, ids), output)) {
      return ((OnnxTensor) result.get(0)).getFloatBuffer().array();
    }
  }

  @Override
  public void close() throws OrtException {
    try (sessionOptions) { // they hold the kernel library, so they close last
      if (utf8 != null) {
        utf8.close();
      }
      if (session != null) {
        session.close();
      }
    }
  }

  private static Map<String, OnnxTensor> feed(OnnxTensor x, OnnxTensor text, OnnxTensor ids) {
    if (ids == null) {
      return text == null ? Map.of("X", x) : Map.of("X", x, "X_text", text);
    }
    return text == null ? Map.of("X", x, "X_int", ids) : Map.of("X", x, "X_text", text, "X_int", ids);
  }

  /** In the source model's order, so that --int-ids does not change it. */
  private static Layout withIdsAsText(Layout own, JsonObject format) {
    Set<String> numeric = new HashSet<>(own.numbers());
    List<String> text = strings(format.get("columns")).stream().filter(name -> !numeric.contains(name)).toList();
    return new Layout(own.numbers(), text);
  }

  /** onnxruntime falls back to standard operators without a word, so the file holds a tiny model that tells. */
  private boolean runsOnKernel(String probeHex) throws OrtException {
    if (probeHex == null) {
      return false;
    }
    try (OrtSession probe = ENV.createSession(HexFormat.of().parseHex(probeHex), sessionOptions);
        OrtSession.Result result = probe.run(Map.of())) {
      return ((OnnxTensor) result.get(0)).getFloatBuffer().get() == 1;
    }
  }

  /**
   * By position in X_text, the categories that a service with integer IDs cannot supply, which may be a few such as
   * "other". If most are like that, or one is a number in another spelling, then its IDs would pass for unseen.
   */
  private static Map<Integer, Set<String>> textOnlyCategories(String json, List<String> text, Set<String> ids) {
    Map<Integer, Set<String>> result = new HashMap<>();
    if (json == null || text.stream().noneMatch(ids::contains)) {
      return result;
    }
    JsonObject byColumn = JsonParser.parseString(json).getAsJsonObject();
    for (int position = 0; position < text.size(); position++) {
      String name = text.get(position);
      List<String> all = ids.contains(name) ? strings(byColumn.get(name)) : List.of();
      List<String> textOnly = all.stream().filter(category -> Scorer.integerId(category) == Scorer.UNSEEN_ID).toList();
      for (String category : textOnly) {
        if (textOnly.size() * 2 > all.size() || NUMBER.matcher(category).matches()) {
          throw new IllegalArgumentException(
              "The service supplies '%s' as integers, but the model has categories such as ".formatted(name)
                  + "'" + category + "'. Supply the column as text, or train on the integers");
        }
      }
      result.put(position, new HashSet<>(textOnly));
    }
    return result;
  }

  /** A category that the service cannot supply goes through its code as unseen, and is put back afterwards. */
  private int checkGoldenRows(Map<String, String> metadata, Scorer.Fill fill, List<String> text, int width)
      throws OrtException {
    Set<String> ids = new HashSet<>(layout.ids());
    Map<Integer, Set<String>> textOnly = textOnlyCategories(metadata.get("treelr.categories"), text, ids);
    if (!metadata.containsKey("treelr.golden")) {
      return 0;
    }
    List<JsonElement> rows = versioned(metadata, "treelr.golden", GOLDEN_VERSION).getAsJsonArray("rows").asList();
    Map<String, Object> cells = new HashMap<>();
    Map<Integer, String> replaced = new HashMap<>();
    Batch batch = new Batch(rows.size(), layout);
    for (int index = 0; index < rows.size(); index++) { // each holds the values that differ from the row before
      for (var entry : rows.get(index).getAsJsonObject().getAsJsonObject("set").entrySet()) {
        JsonElement cell = entry.getValue();
        if (cell.isJsonNull()) {
          cells.remove(entry.getKey());
        } else {
          cells.put(entry.getKey(), cell.getAsJsonPrimitive().isString() ? cell.getAsString() : cell.getAsDouble());
        }
      }
      Map<String, Object> supplied = new HashMap<>(cells);
      supplied.replaceAll((key, cell) -> ids.contains(key) && cell instanceof String id ? Scorer.integerId(id) : cell);
      fill.fill(supplied, layout, batch, index);
      for (var column : textOnly.entrySet()) {
        if (cells.get(text.get(column.getKey())) instanceof String cell && column.getValue().contains(cell)) {
          replaced.put(index * text.size() + column.getKey(), cell);
        }
      }
    }
    float[] scores = score(batch, replaced);
    for (int index = 0; index < rows.size(); index++) {
      JsonObject row = rows.get(index).getAsJsonObject();
      float found = scores[index * width + row.get("output").getAsInt()];
      if (!(Math.abs(found - row.get("score").getAsDouble()) <= row.get("tolerance").getAsDouble())) {
        throw new IllegalStateException(
            "Golden row %d scores %s, not %s. ".formatted(index, found, row.get("score"))
                + "Check the order, type and missing values of the columns. "
                + "The row sets %.300s".formatted(row.get("set")));
      }
    }
    return rows.size();
  }

  private static JsonObject versioned(Map<String, String> metadata, String key, int newest) {
    JsonObject value = JsonParser.parseString(metadata.get(key)).getAsJsonObject();
    if (value.get("version").getAsInt() > newest) {
      throw new IllegalArgumentException("The model's " + key + " is newer than this code");
    }
    return value;
  }

  private static List<String> strings(JsonElement array) {
    if (array == null || array.isJsonNull()) {
      return List.of();
    }
    return array.getAsJsonArray().asList().stream().map(JsonElement::getAsString).toList();
  }
}
